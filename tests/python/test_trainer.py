"""transformers' Trainer on a patched model: each way to use it is fused, or warns once."""

import copy

import kloss
import pytest
import torch
import torch.nn.functional as F
import transformers
from families import batch, tiny, warnings_of_any_size


def shifted_loss(outputs, labels, num_items_in_batch=None):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


class WeightedTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        logits, labels = outputs.logits[:, :-1], inputs["labels"][:, 1:]
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        loss = (losses * (1 + (logits.argmax(-1) == labels)) * labels.remainder(3)).mean()
        return (loss, outputs) if return_outputs else loss


def accuracy(found):
    ids = found.predictions if found.predictions.ndim == 2 else found.predictions.argmax(-1)
    return {"accuracy": (ids[:, :-1] == found.label_ids[:, 1:]).mean(), "ids": ids.sum()}


def results(model, device, folder, kind=transformers.Trainer, arguments=None, **options):
    torch.manual_seed(0)
    inputs = batch(rows=16)
    data = [{name: each[row] for name, each in inputs.items()} for row in range(16)]
    settings = transformers.TrainingArguments(
        *(folder,),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        optim="sgd",
        learning_rate=0.1,
        save_strategy="no",
        use_cpu=device == "cpu",
        report_to=[],
        **(arguments or {}),
    )
    trainer = kind(model, settings, train_dataset=data, eval_dataset=data, **options)
    loss, metrics = trainer.train().training_loss, trainer.evaluate()
    metrics = [float(metrics.get("eval_" + name, 0)) for name in ("loss", "accuracy", "ids")]
    return loss, metrics, list(model.parameters())


ARGMAX = {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({}, None),
        ({"compute_metrics": accuracy, **ARGMAX}, None),
        ({"compute_loss_func": shifted_loss}, None),
        ({"kind": WeightedTrainer}, None),
        ({"compute_metrics": accuracy}, "pass preprocess_logits_for_metrics"),
        ({"arguments": {"label_smoothing_factor": 0.25}}, "pass label_smoothing to kloss.patch"),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, dict) else "",
)
def test_training_and_evaluation(device, tmp_path, options, remedy):
    model = tiny("granite")
    with warnings_of_any_size() as said:
        actual = results(kloss.patch(copy.deepcopy(model)), device, tmp_path, **options)
    expected = results(model, device, tmp_path, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert [remedy in each for each in said] == ([True] if remedy else [])


def test_the_patchs_smoothing_is_the_trainers(device, tmp_path):
    model = tiny("granite")
    with warnings_of_any_size() as said:
        actual = results(kloss.patch(copy.deepcopy(model), label_smoothing=0.25), device, tmp_path)
    expected = results(model, device, tmp_path, arguments={"label_smoothing_factor": 0.25})
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert not said
