"""`forward` behaves as the host's: its outputs, its cache, and its graphs under `torch.compile`."""

import inspect

import pytest
import torch
import transformers as hf
from peft import LoraConfig, inject_adapter_in_model
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import qavit_hf
from tests.tiny import (
    BUILDERS,
    PICTURES,
    QUESTIONS,
    SAMPLED_HOSTS,
    assert_same,
    tiny_batch,
    tiny_host,
    tiny_model,
    without_question,
)

DECODERS = ["idefics3", "smolvlm", "llava", "blip2_opt", "instructblip_vicuna", "qwen2_5_vl"]


def choose_fusion(name):
    return "residual" if name == "qwen2_5_vl" else "paper"


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl"])
def test_forward_returns_the_hosts_output(name):
    model, processor = tiny_model(name, opened=False)
    inputs = tiny_batch(processor)
    options = {"use_cache": True, "output_hidden_states": True}
    actual, expected = model(**inputs, **options), tiny_host(name)[0](**without_question(inputs), **options)
    assert type(actual) is type(expected)
    assert list(actual) == list(expected)
    assert_close(actual.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
    assert_close(model.base_model(**inputs | {"labels": None}).last_hidden_state, actual.hidden_states[-1])


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_decoding_with_the_returned_cache_equals_a_full_pass(name):
    model, processor = tiny_model(name)
    inputs, tokens = processor(images=PICTURES[0], text=QUESTIONS[0]), torch.tensor([[7, 8, 9]])
    input_ids = torch.cat([inputs["input_ids"], tokens], dim=1)
    expected = model(**inputs | {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}).logits[:, -3:]
    cache = model(**inputs, use_cache=True).cache
    actual = torch.cat([model(token, cache=cache).logits for token in tokens.split(1, dim=1)], dim=1)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_precomputed_image_features_give_the_same_beams_twice(name):
    model, processor = tiny_model(name)
    inputs, options = tiny_batch(processor, None), {"num_beams": 2, "max_new_tokens": 3}
    expected, features = model.generate(**inputs, **options), {"image": model.get_image_features(**inputs)}
    del inputs["pixel_values"]
    for _ in range(2):
        assert_same(model.generate(**inputs, mm_encoder_outputs=features, **options), expected)


class SynchronizationRecorder(TorchFunctionMode):
    """Records the calls in qavit_hf that would wait for an accelerator."""

    READS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "unique", "__bool__", "__int__", "__float__"}

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        # Stands for an accelerator, on which the model takes none of its shortcuts for the CPU.
        if getattr(getattr(function, "__self__", None), "__name__", "") == "is_cpu":
            return False
        indices = args[1] if name == "__getitem__" else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        has_mask = any(isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in indices)
        is_unsized = name == "repeat_interleave" and "output_size" not in (kwargs or {})
        caller = inspect.currentframe().f_back
        if (name in self.READS or has_mask or is_unsized) and caller.f_globals["__name__"].startswith("qavit_hf"):
            self.calls.append(f"{caller.f_code.co_name}: {name}")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", BUILDERS)
def test_forward_reads_no_tensor_value(name):
    model, processor = tiny_model(name, fusion=choose_fusion(name))
    inputs = tiny_batch(processor)
    expected = model(**inputs).loss
    with SynchronizationRecorder() as recorder:
        loss = model(**inputs, logits_to_keep=None if model.config.is_encoder_decoder else 9).loss
        assert recorder.calls == []
        model.encode_trunk(inputs)
    assert "_hash_tensor: numpy" in recorder.calls
    assert_close(loss, expected)


@pytest.mark.parametrize("name", [name for name in SAMPLED_HOSTS if name != "qwen2_5_vl"])
def test_forward_compiles_to_one_graph_with_the_eager_gradients(name):
    model, processor = tiny_model(name, fusion="residual" if name == "idefics3" else "paper")
    inputs, weights = dict(tiny_batch(processor)), list(model.fusion.parameters())
    # This comes first, since a stock LLaVA cannot install its output hooks inside a graph.
    expected = model(**inputs).loss
    torch.compiler.reset()
    loss = torch.compile(model, backend="eager", fullgraph=True)(**inputs).loss
    assert_close(*((one, torch.autograd.grad(one, weights)) for one in (loss, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "idefics3"])
def test_every_graph_break_is_the_hosts(name):
    model, processor = tiny_model(name)
    inputs = dict(tiny_batch(processor))
    torch.compiler.reset()
    reasons = torch._dynamo.explain(model)(**inputs).break_reasons
    assert reasons
    assert [reason for reason in reasons if "qavit_hf" in reason.user_stack[-1].filename] == []
    assert_close(torch.compile(model, backend="eager")(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
@torch.no_grad()
def test_fusion_reads_the_queries_of_an_adapted_tower(name):
    model, processor = tiny_model(name)
    config = LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
    inject_adapter_in_model(config, model.get_tower())
    inputs = tiny_batch(processor)
    expected = model.eval()(**inputs).logits
    for module in model.get_tower().modules():
        if hasattr(module, "lora_A"):
            module.merge()
    assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_packed_images_of_several_blocks_get_their_own_questions(monkeypatch):
    model, processor = tiny_model("qwen2_5_vl")
    inputs = tiny_batch(processor)
    expected = model(**inputs).logits
    for block_size in (1, 7, 16):
        monkeypatch.setattr("qavit_hf.fusion.hooks._BLOCK_TOKENS", block_size)
        assert_close(model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fusion", ["residual", "paper"])
def test_chunks_of_rows_give_the_outputs_and_gradients_of_one_batch(fusion, monkeypatch):
    model, processor = tiny_model("idefics3", fusion=fusion)
    inputs, weights = tiny_batch(processor), list(model.fusion.parameters())
    inputs["pixel_attention_mask"][1, 0, 8:] = False
    expected = torch.autograd.grad(model(**inputs).loss, weights)
    monkeypatch.setattr("qavit_hf.fusion.hooks._CPU_TRAINING_CHUNK_TOKENS", 32)
    monkeypatch.setattr("qavit_hf.fusion.hooks._CPU_MAX_SAVED_TOKENS", 32)
    assert_close(torch.autograd.grad(model(**inputs).loss, weights), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", BUILDERS)
@torch.no_grad()
def test_wrapped_host_is_unchanged_when_called_directly(name):
    model, processor = tiny_model(name, fusion=choose_fusion(name))
    inputs = tiny_batch(processor, None)
    model.generate(**inputs, max_new_tokens=1)
    hosts = model.host, tiny_host(name)[0]
    image_inputs = model.select_image_inputs(inputs)
    assert_close(*(list(model.host_spec.get_image_features(host, image_inputs).pooler_output) for host in hosts))


def test_question_of_padding_alone_gives_finite_logits():
    model, processor = tiny_model("vit_t5", question_encoder="encoder")
    inputs = tiny_batch(processor)
    inputs["question_attention_mask"][1] = 0
    assert model(**inputs).logits.isfinite().all()


@pytest.mark.parametrize("name", ["input_ids", "question_input_ids", "labels"])
def test_token_id_beyond_the_embeddings_names_the_remedy(name):
    model, processor = tiny_model("vit_t5")
    inputs = tiny_batch(processor)
    inputs[name][0, 0] = model.get_input_embeddings().num_embeddings
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        model(**inputs)


def test_multimodal_auto_class_takes_use_cache(tmp_path):
    model, processor = tiny_model()
    model.save_pretrained(tmp_path)
    inputs = tiny_batch(processor, None)
    loaded = hf.AutoModelForMultimodalLM.from_pretrained(tmp_path, use_cache=False)
    assert isinstance(loaded, qavit_hf.QAViTForConditionalGeneration)
    assert loaded(**inputs).cache is None
    assert model(**inputs).cache is not None
