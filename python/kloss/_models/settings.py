"""What a patched model holds of its patch, and the one warning that it may give."""

from __future__ import annotations

from typing import Any

from .. import _core
from .._runtime.usage_warning import warn

# The model's attribute: a SimpleNamespace, with `options` for cross_entropy, and `warned`.
SETTINGS = "_kloss_patch"
BUDGET = _core.DEFAULT_BUDGET
_TERMS = ("label_smoothing", "z_loss")

_IF_NORMALIZED = (
    "In place of Trainer's label_smoothing_factor, pass label_smoothing to kloss.patch. For the "
    "entropy or a divergence, use kloss.token_terms or kloss.divergence"
)
_OTHERWISE = (
    "F.cross_entropy, argmax, log_softmax with gather, and kloss's functions need no logits. For "
    "Trainer's compute_metrics, pass preprocess_logits_for_metrics=lambda x, _: x.argmax(-1)"
)


def memory_options(settings: Any) -> dict[str, Any]:
    return {name: settings.options[name] for name in ("skip_dropped_rows", "workspace_budget")}


def loss_terms(settings: Any) -> dict[str, Any]:
    """The options that change the value of the model's own loss."""
    return {name: value for name, value in settings.options.items() if name in _TERMS and value}


def warn_once(settings: Any, message: str) -> None:
    if not settings.warned:
        settings.warned = True
        warn(message)


def warn_if_large(settings: Any, size: int, use: str, is_normalized: bool) -> None:
    if size > (settings.options["workspace_budget"] or BUDGET):
        remedy = _IF_NORMALIZED if is_normalized else _OTHERWISE
        warn_once(
            settings,
            f"a patched model's logits were materialized for {use}, and are over the workspace "
            f"budget. {remedy}",
        )
