"""TRL's trainers, unmodified: which question each image gets, what trains, and what is saved."""

import copy

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl

from qavit_hf import QAViTForConditionalGeneration
from tests import tiny

QUESTIONS = ["what colour?", "how many of the blue sign?", "is the sign red?", "what is the sign?"]
HOSTS = ["idefics3", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llava", "qwen2_5_vl"))]
# TRL otherwise drops the `text` column of a data set with images.
KEEP_TEXT_COLUMN = {"remove_unused_columns": False}


def create_model(name="idefics3", **options):
    return tiny.tiny_model(name, **({"max_tiles": 1} if name == "idefics3" else {}) | options)


def create_turn(role, text):
    return [{"role": role, "content": text}]


def create_rows(layout, image_counts=(1, 2, 1, 1), placeholder="<image>"):
    """Return a row for each question. `image_counts=None` gives an `image` column in place of `images`."""
    rows = []
    for index, question in enumerate(QUESTIONS):
        count = image_counts[index] if image_counts else 1
        images = [tiny.picture(10 * index + offset) for offset in range(count)]
        prompt, text = create_turn("user", question), placeholder * count + question
        chosen, rejected = create_turn("assistant", "red"), create_turn("assistant", "blue sign")
        history = create_turn("user", "who?") + create_turn("assistant", "he")
        columns = {
            "messages": {"messages": prompt + chosen},
            "completion": {"prompt": prompt, "completion": chosen},
            "multi-turn completion": {"prompt": history + prompt, "completion": chosen},
            "standard completion": {"prompt": text, "completion": " red"},
            "text": {"text": text + " red"},
            "preference": {"prompt": prompt, "chosen": chosen, "rejected": rejected},
            "standard preference": {"prompt": text, "chosen": " red", "rejected": " blue sign"},
            "prompt": {"prompt": prompt},
            "multi-turn prompt": {"prompt": history + prompt},
        }
        rows.append(columns[layout] | ({"images": images} if image_counts else {"image": images[0]}))
    return rows


def reward_checksum(completion_ids, **columns):
    return [float(sum(ids) % 101) for ids in completion_ids]


def create_trainer(method, model, processor, rows, output_directory, config=(), **options):
    """Return a trainer whose one step covers every row, with TRL's defaults otherwise."""
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"learning_rate": 0.01, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    if method == "GRPO":
        settings |= {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 3}
        options["reward_funcs"] = reward_checksum
    arguments = getattr(trl, f"{method}Config")(str(output_directory), **settings | dict(config))
    dataset = datasets.Dataset.from_list(rows)
    trainer_class = getattr(trl, f"{method}Trainer")
    return trainer_class(model, args=arguments, train_dataset=dataset, processing_class=processor, **options)


def list_image_questions(inputs):
    """Return a checksum of each image's pixels, with its question's token ids."""
    pixels, grid = inputs["pixel_values"], inputs.get("image_grid_thw")
    images = pixels if grid is None else pixels.split(grid.prod(1).tolist())
    rows = zip(images, inputs["question_input_ids"], inputs["question_attention_mask"], strict=True)
    return [(round(image.double().sum().item(), 3), tuple(ids[mask.bool()].tolist())) for image, ids, mask in rows]


@pytest.fixture
def tower_calls(monkeypatch):
    """For each run of any model's tower: the model, whether gradients were on, and `list_image_questions`."""
    calls, get_image_features = [], QAViTForConditionalGeneration.get_image_features

    def record_call(model, pixel_values, ids, mask, *args, **kwargs):
        inputs = {"pixel_values": pixel_values, "question_input_ids": ids, "question_attention_mask": mask}
        calls.append((model, torch.is_grad_enabled(), list_image_questions(inputs | kwargs)))
        return get_image_features(model, pixel_values, ids, mask, *args, **kwargs)

    monkeypatch.setattr(QAViTForConditionalGeneration, "get_image_features", record_call)
    return calls


def copy_fusion_weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if "fusion." in name}


def train_and_check(trainer, rows, tower_calls, pass_count):
    """Train, and assert that the fusion changed and that each image got its question in each of `pass_count` passes."""
    before = copy_fusion_weights(trainer.model)
    trainer.train()
    after = copy_fusion_weights(trainer.model)
    trained = [name for name, weight in trainer.model.named_parameters() if name in before and weight.requires_grad]
    assert trained and all(not before[name].equal(after[name]) for name in trained)
    expected = set()
    for row, question in zip(rows, QUESTIONS, strict=True):
        for image in row["images"] if "images" in row else [row["image"]]:
            expected.update(list_image_questions(trainer.processing_class(image, question)))
    passes = {}
    for model, is_training, pairs in tower_calls:
        passes.setdefault((id(model), is_training), set()).update(pairs)
    assert list(passes.values()) == [expected] * pass_count


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize(
    ("method", "layout", "image_counts"),
    [
        ("SFT", "messages", None),
        ("SFT", "completion", (1, 2, 0, 1)),
        ("SFT", "multi-turn completion", None),
        ("SFT", "standard completion", (1, 2, 1, 1)),
        ("DPO", "preference", (1, 2, 1, 1)),
        ("DPO", "standard preference", None),
        ("GRPO", "prompt", (1, 2, 0, 1)),
        ("GRPO", "multi-turn prompt", None),
    ],
)
def test_each_image_gets_its_question(name, method, layout, image_counts, tmp_path, tower_calls):
    model, processor = create_model(name)
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>" if name == "qwen2_5_vl" else "<image>"
    rows = create_rows(layout, image_counts, placeholder)
    options = {"ref_model": copy.deepcopy(model)} if method == "DPO" else {}
    trainer = create_trainer(method, model, processor, rows, tmp_path, **options)
    train_and_check(trainer, rows, tower_calls, 1 if method == "SFT" else 2)


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize(
    ("method", "layout", "pass_count"), [("SFT", "messages", 1), ("DPO", "preference", 2), ("GRPO", "prompt", 3)]
)
def test_a_checkpoint_path_trains_saves_and_reloads(name, method, layout, pass_count, tmp_path, tower_calls):
    create_model(name)[0].save_pretrained(tmp_path / "base")
    rows, config = create_rows(layout), {"beta": 0.1} if method == "GRPO" else {}
    trainer = create_trainer(method, str(tmp_path / "base"), None, rows, tmp_path / "trained", config)
    train_and_check(trainer, rows, tower_calls, pass_count)
    trainer.save_model()
    loaded = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "trained")
    tiny.assert_same(copy_fusion_weights(loaded), copy_fusion_weights(trainer.model))


@pytest.mark.parametrize("name", HOSTS)
@pytest.mark.parametrize(
    ("method", "layout", "pass_count"), [("SFT", "completion", 1), ("DPO", "preference", 2), ("GRPO", "prompt", 2)]
)
def test_peft_config_trains_and_saves_the_fusion(name, method, layout, pass_count, tmp_path, tower_calls):
    create_model(name)[0].save_pretrained(tmp_path / "base")
    rows, lora = create_rows(layout), peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    trainer = create_trainer(method, str(tmp_path / "base"), None, rows, tmp_path / "adapter", peft_config=lora)
    train_and_check(trainer, rows, tower_calls, pass_count)
    trainer.save_model()
    inputs = trainer.processing_class(tiny.picture(), QUESTIONS[0])
    loaded = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "adapter")
    trained = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    torch.testing.assert_close(loaded(**inputs).logits, trained(**inputs).logits)


def test_a_completion_that_spells_a_user_turn_does_not_change_the_question():
    model, processor = create_model("llava", cues="ocr")
    image, cues = tiny.picture(), {"ocr": ["stop"]}
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "why?"}]}]
    prompt = processor.apply_chat_template(chat, tokenize=True, return_tensors=None, cues=cues)
    completion = processor.tokenizer.encode("red user:who? assistant:", add_special_tokens=False)
    input_ids = torch.tensor([prompt["input_ids"][0] + completion])
    text = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    image_inputs = processor(images=[[image]], text=[text], cues=cues)
    question = processor.encode_questions("why?")
    expected = model(input_ids, pixel_values=image_inputs["pixel_values"], **question).logits
    tiny.assert_same(model(**image_inputs | {"input_ids": input_ids, "attention_mask": None}).logits, expected)
    tiny.assert_same(model(**image_inputs).logits, model(**tiny.without_question(image_inputs)).logits)
    with pytest.raises(ValueError, match="does not start with a prompt that their processor tokenized"):
        model(**image_inputs | {"input_ids": input_ids[:, 1:], "attention_mask": None})


@pytest.mark.parametrize("placeholder", ["<image>", ""])
def test_plain_text_with_an_answer_is_rejected(placeholder, tmp_path):
    trainer = create_trainer("SFT", *create_model(), create_rows("text", None, placeholder), tmp_path, KEEP_TEXT_COLUMN)
    with pytest.raises(ValueError, match="cannot be separated from its answer"):
        trainer.train()


def test_rendered_text_gives_the_tower_only_the_question(tmp_path, tower_calls):
    model, processor = create_model()
    rows = create_rows("messages", None)
    for row in rows:
        messages = trl.prepare_multimodal_messages(row.pop("messages"), images=[row["image"]])
        row["text"] = processor.apply_chat_template(messages)
    train_and_check(create_trainer("SFT", model, processor, rows, tmp_path, KEEP_TEXT_COLUMN), rows, tower_calls, 1)


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_5_vl"])
def test_several_answers_after_an_image_are_rejected(name):
    _, processor = create_model(name)
    image, turns = tiny.picture(), [*create_turn("user", "who?"), *create_turn("assistant", "he")]
    chat = trl.prepare_multimodal_messages(turns * 2, images=[image])
    with pytest.raises(ValueError, match="one prompt-completion row for each answer"):
        processor.apply_chat_template(chat, tokenize=True)
    text = processor.apply_chat_template(chat)
    with pytest.raises(ValueError, match="one prompt-completion row for each answer"):
        processor(image, text)
    expected = processor.encode_questions("who?")["question_input_ids"]
    assert processor(image, text, question="who?")["question_input_ids"].equal(expected)
    assert processor.apply_chat_template(chat, tokenize=True, continue_final_message=True)["question_input_ids"].equal(
        expected
    )
