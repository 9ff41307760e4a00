"""Whatever is done with a model whose LoRA is merged for inference, the LoRA counts once."""

import copy
import pickle

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from transformers import AutoModel, Trainer, TrainerCallback, TrainingArguments, pipeline

from qavit_hf import QAViTCollator, QAViTVisionModel, retrofit
from qavit_hf.evaluation import evaluate
from tests import tiny
from tests.tiny import assert_same, tiny_batch, tiny_host, tiny_model, train_steps
from tests.training.runs import examples


def tuned(model, processor):
    model.add_lora(rank=2)
    model.prepare_for_training()
    train_steps(model, inputs := tiny_batch(processor))
    return model, processor, inputs


def assert_near(first, second):
    torch.testing.assert_close(first, second, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", tiny.BUILDERS)
def test_a_state_dict_means_the_same_merged_or_not(name, tmp_path):
    model, _, inputs = tuned(*tiny_model(name))
    best, expected = copy.deepcopy(model.state_dict()), model(**inputs).logits
    model.prepare_for_inference()
    assert_same(model.state_dict(), best)

    train_steps(model, inputs)
    model.prepare_for_inference()
    model.save_pretrained(tmp_path, state_dict=best)
    assert_near(AutoModel.from_pretrained(tmp_path)(**inputs).logits, expected)
    model.prepare_for_inference()
    model.load_state_dict(best)
    assert_same(model(**inputs).logits, expected)


def test_copies_and_an_offloaded_model_keep_their_lora():
    model, _, inputs = tuned(*tiny_model("idefics3"))
    best, expected = copy.deepcopy(model.state_dict()), model(**inputs).logits
    model.prepare_for_inference()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(other.state_dict(), best)
    cpu_offload(model.host.model.text_model, torch.device("cpu"))
    assert_near(model(**inputs).logits, expected)


def test_saving_and_answering_leave_it_merged(tmp_path):
    model, processor, inputs = tuned(*tiny.from_saved_host(tiny.save_host("vit_t5", tmp_path / "host")))
    model.prepare_for_inference()
    expected = model(**inputs).logits
    model.save_pretrained(tmp_path / "full")
    model.save_pretrained(tmp_path / "small", trained_only=True)
    evaluate(model, processor, examples(2), out=tmp_path / "scores", max_new_tokens=1)
    pipeline("visual-question-answering", model=model, processor=processor)(tiny.picture(), "what?")
    QAViTVisionModel.from_model(model)
    assert {layer.merged_weight is not None for layer in model.modules() if hasattr(layer, "lora_A")} == {True}
    assert_same(model(**inputs).logits, expected)


@pytest.mark.parametrize("name", ["llava", "blip_vqa", "vit_t5"])
def test_a_plain_trainer_loads_its_checkpoints_with_their_lora(name, tmp_path):
    inputs, started = tiny_batch(tiny_model(name)[1]), []

    class Watch(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            started.append(model.eval()(**inputs).logits)

    def run(resume=None):
        model, processor = tiny_model(name)
        model.add_lora(rank=2)
        # The first step counts as the best.
        best = {"load_best_model_at_end": True, "metric_for_best_model": "earliness", "eval_strategy": "steps"}
        steps = {"max_steps": 3, "save_steps": 1, "eval_steps": 1, "learning_rate": 0.02}
        args = TrainingArguments(str(tmp_path), use_cpu=True, **best, **steps)
        trainer = Trainer(model, args, QAViTCollator(processor), examples(8), examples(1), callbacks=[Watch()])
        trainer.evaluate = lambda **_: {"eval_earliness": -trainer.state.global_step}
        trainer.train(resume)
        return model.eval()(**inputs).logits

    def saved(step):
        return AutoModel.from_pretrained(tmp_path / f"checkpoint-{step}")(**inputs).logits

    assert_near(run(), saved(1))
    final = saved(3)
    run(str(tmp_path / "checkpoint-2"))
    assert_near(started[1], saved(2))
    assert_same(saved(3), final)


def test_inference_modifies_no_base_weight_and_state_dict_has_no_side_effect():
    model, _, inputs = tuned(*tiny_model("llava"))
    weights = {name: weight.clone() for name, weight in model.named_parameters()}
    model.prepare_for_inference()
    expected = model(**inputs).logits
    assert_same(dict(model.named_parameters()), weights)
    assert model.state_dict().keys() == weights.keys()
    assert_same(model(**inputs).logits, expected)


def test_a_full_checkpoint_of_another_base_loads_into_a_model_with_lora(tmp_path):
    model, _, inputs = tuned(*tiny_model("llava"))
    model.save_pretrained(tmp_path)
    other, _, _ = tuned(*tiny_model("llava"))
    with torch.no_grad():
        for name, weight in other.named_parameters():
            weight.add_(0.1 * ("base_layer" in name))
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_near(other(**inputs).logits, model(**inputs).logits)
    assert not AutoModel.from_pretrained(tmp_path, output_loading_info=True)[1]["unexpected_keys"]


@pytest.mark.parametrize("train_tower", [False, True])
def test_models_of_one_loaded_host_do_not_share_their_training(train_tower):
    host, host_processor = tiny_host("llava")
    first, processor = retrofit(host, host_processor, train_tower=train_tower)
    baseline, inputs = retrofit(host, host_processor, fusion="none")[0], tiny_batch(processor)
    assert baseline.get_input_embeddings().weight.is_set_to(first.get_input_embeddings().weight)
    expected = baseline(**inputs).logits
    train_steps(first, inputs)
    assert_same(baseline(**inputs).logits, expected)
    with pytest.raises(ValueError, match="trained in place"):
        retrofit(host, host_processor, fusion="none")


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("targets", [["q", "v"], ["o"]])
def test_peft_is_refused_and_nothing_is_lost(merged, targets):
    model, _, inputs = tuned(*tiny_model("vit_t5"))
    expected = model(**inputs).logits
    if merged:
        model.prepare_for_inference()
    with pytest.raises(ValueError, match="Save it in full"):
        get_peft_model(model, LoraConfig(target_modules=targets, modules_to_save=["fusion"]))
    assert_near(model.train().eval()(**inputs).logits, expected)


def test_a_host_with_lora_is_not_retrofitted():
    host, processor = tiny_host("llava")
    retrofit(host, processor)[0].add_lora()
    with pytest.raises(ValueError, match="trained in place"):
        retrofit(host, processor, fusion="none")
    host = inject_adapter_in_model(LoraConfig(target_modules=["q_proj"]), tiny_host("llava")[0])
    with pytest.raises(ValueError, match="Merge them first"):
        retrofit(host, processor)
    with pytest.warns(UserWarning, match="stock model"):
        assert pipeline("visual-question-answering", model=host, processor=processor)(tiny.picture(), "what?")


def test_training_goes_on_in_float32_after_answering_in_bfloat16():
    host, processor = tiny_host("vit_t5")
    model, _, _ = tuned(*retrofit(host.bfloat16(), processor))
    model.prepare_for_inference()
    assert {weight.dtype for weight in model.host.projector.parameters()} == {torch.bfloat16}
    assert {weight.dtype for weight in model.train().parameters() if weight.requires_grad} == {torch.float32}


def test_a_widened_model_is_merged_again_as_its_checkpoint_is(tmp_path):
    folder = tiny.save_host("vit_t5", tmp_path / "host", torch.bfloat16)
    model, _, inputs = tuned(*tiny.from_saved_host(folder, dtype=torch.bfloat16))
    model.prepare_for_inference()
    model.float().prepare_for_inference()
    model.save_pretrained(tmp_path / "small", trained_only=True)
    assert_same(AutoModel.from_pretrained(tmp_path / "small")(**inputs).logits, model(**inputs).logits)
