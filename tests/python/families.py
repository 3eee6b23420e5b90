"""Checks kloss.patch on tiny models. As a script, it takes every family that transformers has."""

import collections
import contextlib
import copy
import sys
import warnings
from unittest import mock

import kloss
import numpy
import torch
import transformers
from kloss._models import settings
from kloss._models.lazy_logits import LazyLogits
from transformers.models.auto import modeling_auto

VOCABULARY = 160
KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "multimodal": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
_SIZES = {
    64: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim "
    "hidden_dim word_embed_proj_dim lru_width intermediate_size ffn_dim d_ff d_inner n_inner dff "
    "decoder_ffn_dim encoder_ffn_dim ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "attention_hidden_size expert_ffn_hidden_size dense_intermediate_size",
    128: "mamba_d_ssm",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_kv_heads linear_num_key_heads linear_num_value_heads",
    16: "head_dim d_head d_kv kv_channels v_head_dim q_lora_rank kv_lora_rank mamba_d_head "
    "mamba_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    2: "num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group n_groups mamba_n_groups",
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
_LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
# Where a family has one of these, it gets a value that shows in the loss.
_BETWEEN_HEAD_AND_LOSS = {
    **dict.fromkeys(("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"), 2.0),
    **dict.fromkeys(("logit_scale", "lm_head_multiplier", "output_multiplier"), 0.5),
    **dict.fromkeys(("logits_scaling", "logits_mup_width_multiplier"), 3.0),
    **dict.fromkeys(("is_decoder", "lm_head_bias", "output_router_logits"), True),
    "z_loss_coefficient": 0.125,
    "unpadded_vocab_size": VOCABULARY - 8,
}


# Each family has rules of its own for its sizes, which one of these may meet.
_ATTEMPTS = [
    {},
    {"keeps_layers": True},
    {"fills": True},
    {"fills": True, "sizes": {"head_dim": 8, "qk_head_dim": 16}},
    {"sizes": {"num_heads": 8}},
    {"sizes": {"head_dim": 128, "hidden_size": 512}},
    {"keeps_layers": True, "fills": True},
]


def _shrunk(fields, keeps_layers, fills, more):
    """A config's fields, with those of the configs inside it."""
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= more
    if not keeps_layers:
        sizes |= dict.fromkeys(_LAYERS.split(), 2)
    depth = next((fields[name] for name in _LAYERS.split() if name in fields), None)
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = _shrunk(value, keeps_layers, fills, more)
        elif name in _BETWEEN_HEAD_AND_LOSS:
            value = _BETWEEN_HEAD_AND_LOSS[name]
        elif name == "use_cache":
            value = False
        elif name == "mrope_section" and isinstance(value, list):
            value = [2, 3, 3]
        elif name in sizes and (type(value) is int or (fills and value is None)):
            value = sizes[name]
        elif type(value) is int and str(name).endswith(("token_id", "token_index", "_token")):
            value = value if value < 3 else VOCABULARY - 1 - value % 7
        elif isinstance(value, list) and len(value) == depth and not keeps_layers:
            value = [value[0], value[-1]]
        small[name] = value
    return small


def tiny(family, kind="causal", keeps_layers=False, fills=False, sizes=None, **changes):
    kind_of_config = transformers.CONFIG_MAPPING[family]
    kind_of_model = getattr(transformers, KINDS[kind][family])
    fields = _shrunk(kind_of_config().to_dict(), keeps_layers, fills, sizes or {}) | changes
    if kind in ("encoder-decoder", "masked"):
        fields |= {"is_decoder": False} if "is_decoder" in fields else {}
        fields |= {"decoder_start_token_id": 2} if kind == "encoder-decoder" else {}
        fields |= {"pad_token_id": 1} if fields.get("pad_token_id") is None else {}
    config = kind_of_config.from_dict(fields)
    if kind_of_model.config_class is not kind_of_config:
        config = config.get_text_config()
    with torch.device("meta"):
        if sum(each.numel() for each in kind_of_model(copy.deepcopy(config)).parameters()) > 1e8:
            raise ValueError("it is not tiny")
    model = kind_of_model(config).train()
    # Logits of a usual size, at which a cap shows.
    for name, each in getattr(model.get_output_embeddings(), "_parameters", {}).items():
        if each is not None:
            torch.nn.init.normal_(each, std=0.25 if name == "weight" else 1)
    for name, each in (*model.named_buffers(), *model.named_parameters()):
        if name.endswith(("final_logits_bias", "lm_head.bias")):
            torch.nn.init.normal_(each)
    return model


def batch(device="cpu", rows=2):
    tokens, labels = torch.randint(3, VOCABULARY - 16, (2, rows, 12), device=device)
    labels[0, :5] = -100
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def step(model, inputs, call=None):
    """The outputs and each gradient, with the same dropout every time."""
    model.zero_grad()
    torch.manual_seed(1)
    numpy.random.seed(1)
    outputs = (model if call is None else call)(**inputs)
    outputs.loss.backward()
    return outputs, {name: each.grad for name, each in model.named_parameters()}


def assert_same_step(actual, expected, share=2e-4):
    torch.testing.assert_close(actual[0].loss, expected[0].loss, rtol=share / 10, atol=0)
    largest = max(each.abs().max().item() for each in expected[1].values() if each is not None)
    for name, wanted in expected[1].items():
        # Some gradients are 0 but for rounding.
        size = 0 if wanted is None else max(wanted.abs().max().item(), largest / 100)
        torch.testing.assert_close(actual[1][name], wanted, rtol=0, atol=share * size, msg=name)


def is_lazy(logits):
    """Whether they are lazy, and have not been materialized."""
    return isinstance(logits, LazyLogits) and not logits.deferred.tape.values


@contextlib.contextmanager
def warnings_of_any_size():
    """kloss's warnings, as if even these small logits were over the budget."""
    said = []
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(settings, "BUDGET", 0):
        warnings.simplefilter("always", kloss.UsageWarning)
        yield said
    said += [str(each.message) for each in caught if each.category is kloss.UsageWarning]


@contextlib.contextmanager
def widths_of_products():
    """The last dimension of each operand of PyTorch's own matrix products."""
    widths = set()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as seen:
        yield widths
    products = [each for each in seen.events() if each.name in ("aten::mm", "aten::addmm")]
    widths |= {shape[-1] for each in products for shape in each.input_shapes if shape}


def outcome(model, inputs, expected):
    """None if it is fused, and otherwise the warning."""
    with warnings_of_any_size() as said:
        actual = step(kloss.patch(model), inputs)
    assert_same_step(actual, expected)
    assert len(said) <= 1 and is_lazy(actual[0].logits) == (not said)
    torch.testing.assert_close(actual[0].logits, expected[0].logits)
    return said[0] if said else None


def survey(family, kind):
    for attempt in _ATTEMPTS:
        try:
            torch.manual_seed(0)
            model, inputs = tiny(family, kind, **attempt), batch()
            expected = step(model, inputs)
            assert_same_step(step(model, inputs), expected)
            break
        except Exception as error:
            problem = repr(error)
    else:
        return "not built", problem
    try:
        warning = outcome(model, inputs, expected)
    except Exception as error:
        return "WRONG", repr(error)
    return ("fused", "") if warning is None else ("fell back", warning)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for kind, families in KINDS.items():
        for family in [name for name in families if name in sys.argv[1:] or not sys.argv[1:]]:
            result, detail = survey(family, kind)
            counts[kind, result] += 1
            print(kind, family, result, detail[:200].replace("\n", " "), sep="\t", flush=True)
    print(f"transformers {transformers.__version__}:", dict(sorted(counts.items())))
    sys.exit(any(result == "WRONG" for _, result in counts))
