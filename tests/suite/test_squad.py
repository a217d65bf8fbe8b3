"""SQuAD end to end, through the `deepspeed` launcher."""

import json
import os

import pytest
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from kit import launch, squad, text, zero
from kit.hardware import DEVICE

# Exact match and F1 on dev-v1.1 by ZeRO stage, for DeepSpeed's own pretrained BERT.
GATES = {0: (83.98, 90.71), 1: (84.14, 90.89)}


def recipe(stage, dtype, ranks, **adam):
    optimizer = {"type": "Adam", "params": {"lr": 3e-5, "weight_decay": 0.0, **adam}}
    batch = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 24 // ranks}
    return zero.config(stage, dtype, **batch, steps_per_print=10, gradient_clipping=1.0, optimizer=optimizer)


def examples_in(path):
    return squad.examples(json.loads(path.read_text(encoding="utf-8")))


def fine_tune(folder, config, model, train, dev, *, epochs, ranks, from_scratch=False, seconds=launch.SECONDS):
    paths = {"model": str(model), "train": str(train), "dev": str(dev)}
    orders = {**paths, "config": config, "epochs": epochs, "from_scratch": from_scratch}
    result = launch.run_script("squad.py", orders, folder, ranks=ranks, launcher=launch.deepspeed, seconds=seconds)
    stage = config["zero_optimization"]["stage"]
    assert (result["stage"], result["world_size"], result["device"]) == (stage, ranks, DEVICE)
    predictions, held_out = json.loads((folder / "predictions.json").read_text()), examples_in(dev)
    assert predictions.keys() == {example.id for example in held_out}
    return {**result, **squad.score(held_out, predictions)}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    @launch.once
    def run(stage):
        folder = tmp_path_factory.mktemp("squad")
        train, dev = folder / "train.json", folder / "dev.json"
        train.write_text(json.dumps(text.questions(960, seed=1)))
        dev.write_text(json.dumps(text.questions(200, seed=2)))
        # torch's Adam, which needs no compiler.
        config = recipe(stage, "fp32", 1, lr=5e-3, torch_adam=True)
        model = text.write_bert(folder / "model")
        return fine_tune(folder, config, model, train, dev, epochs=4, ranks=1, from_scratch=True)

    return run


@zero.needs_deepspeed
@pytest.mark.parametrize("stage", [1, pytest.param(0, marks=pytest.mark.slow)], ids=["zero", "plain"])
def test_f1_rises(quick, stage, record_metrics):
    result = quick(stage)
    record_metrics(result, "loss", "exact_match", "f1")
    assert result["f1_before"] < 35
    assert result["f1"] > 85


@zero.needs_deepspeed
@pytest.mark.slow
def test_zero_changes_no_score(quick):
    for name in ("exact_match", "f1"):
        assert quick(1)[name] == pytest.approx(quick(0)[name], abs=2)
    # Both may score 100, which would hide a difference.
    assert quick(1)["loss"] == pytest.approx(quick(0)["loss"], rel=0.25)


@zero.needs_deepspeed
@pytest.mark.slow
@pytest.mark.gpus(4)
@pytest.mark.parametrize("stage", [1, 0], ids=["zero", "plain"])
def test_the_full_recipe(stage, tmp_path, record_metrics):
    files = [text.given(f"squad/{name}") for name in ("checkpoint", "train-v1.1.json", "dev-v1.1.json")]
    config = recipe(stage, "fp16", 4, bias_correction=False)
    result = fine_tune(tmp_path, config, *files, epochs=2, ranks=4, seconds=5 * 3600)
    record_metrics(result, "loss", "exact_match", "f1")
    given = os.environ.get("SQUAD_GATES_ZERO" if stage else "SQUAD_GATES_PLAIN")
    gates = tuple(map(float, given.split(","))) if given else GATES[stage]
    tolerance = float(os.environ.get("SQUAD_TOLERANCE", 0.01))
    assert (result["exact_match"], result["f1"]) == pytest.approx(gates, abs=tolerance)


@pytest.mark.slow
@pytest.mark.requires("safetensors")
def test_a_published_model_gets_its_known_scores_on_xquad(record_metrics):
    found = examples_in(text.given("xquad.en.json"))[:200]
    name = text.pretrained("distilbert/distilbert-base-cased-distilled-squad")
    model = AutoModelForQuestionAnswering.from_pretrained(name).to(DEVICE)
    scores = squad.score(found, squad.predict(model, squad.windows(AutoTokenizer.from_pretrained(name), found), DEVICE))
    record_metrics(scores, "exact_match", "f1")
    assert scores == pytest.approx({"exact_match": 75.50, "f1": 83.92}, abs=0.005)


@pytest.mark.parametrize(
    ("said", "exact_match", "f1"),
    [("The  Dark-red!", 100, 100), ("dark red boat", 0, 80), ("red red", 0, 50), ("blue", 0, 0), ("", 0, 0)],
)
def test_the_scorer(said, exact_match, f1):
    example = squad.Example("1", "", "", ["a darkred", "dark red"], 0)
    assert squad.score([example], {"1": said}) == pytest.approx({"exact_match": exact_match, "f1": f1})


def test_a_long_context_gets_windows_and_only_those_with_the_whole_answer_point_at_it(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(str(text.write_bert(tmp_path)))
    context = "the boat is a boat. " * 5 + "dark red " + "the kite is a kite. " * 5
    found = squad.windows(tokenizer, [squad.Example("1", "what?", context, ["dark red"], 100)], length=21, stride=1)
    pointed = [tokenizer.decode(window.inputs["input_ids"][window.start : window.end + 1]) for window in found]
    assert pointed == ["[CLS]", "[CLS]", "dark red", "[CLS]", "[CLS]"]
