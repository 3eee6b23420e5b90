"""kloss.frameworks.megatron on Megatron Core's own GPT model, which needs Python 3.12 and a GPU."""

import copy

import pytest
import torch
from launch import run_ranks
from oracle import DEVICES

core = pytest.importorskip("megatron.core")
if "cuda" not in DEVICES:
    pytest.skip("Megatron's model needs a GPU", allow_module_level=True)


@pytest.mark.parametrize("size", [1, 2])
def test_a_model_gets_the_same_loss_and_main_gradients(tmp_path, monkeypatch, size):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Megatron compiles its own small functions
    run_ranks("test_megatron.py", "nccl", size, tmp_path / "store")


def build(size, tied, **options):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    torch.manual_seed(0)
    core.tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=4,
        tensor_model_parallel_size=size,
        hidden_dropout=0,
        attention_dropout=0,
        init_method_std=0.25,
        **options,
    )
    # Without TransformerEngine, its norms refuse sequence parallelism.
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = IdentityOp
    block = TransformerBlockSubmodules(layer_specs=[layer], layer_norm=IdentityOp)
    model = GPTModel(config, block, 96, 16, share_embeddings_and_output_weights=tied).cuda()
    ddp = DistributedDataParallelConfig(overlap_grad_reduce=True, grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, ddp, model)


def step(model):
    torch.manual_seed(1)
    tokens, labels = torch.randint(96, (2, 3, 8), device="cuda")
    positions = torch.arange(8, device="cuda").expand(3, 8)
    model.zero_grad_buffer()
    with model.no_sync():
        model(tokens, positions, None, labels=labels).mean().backward()
    loss = model(tokens, positions, None, labels=labels)
    (loss * torch.rand_like(loss)).sum().backward()
    model.finish_grad_sync()
    logits = model(tokens, positions, None)
    # BERT's and T5's data have the label -1, and a mask that leaves those tokens out.
    unlabelled, evaluated = labels % 3 == 0, []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = model(tokens, positions, None, labels=labels.masked_fill(unlabelled, -1))
            evaluated.append(found * ~unlabelled)
    return loss, logits, evaluated, [each.main_grad.clone() for each in model.parameters()]


def check(size):
    from kloss.frameworks import megatron as adapter

    for tied in (False, True):
        for options in [
            {},
            {"sequence_parallel": size > 1, "use_mup": True, "mup_output_mult": 0.5},
        ]:
            model = build(size, tied, **options)
            expected = step(model)
            # Megatron's own fusion needs Apex.
            for linear, keep, fuses in [
                (False, False, False),
                (True, True, False),
                (True, False, True),
            ]:
                model.module.output_layer.gradient_accumulation_fusion = fuses
                heads = []
                hook = model.module.output_layer.register_forward_hook(
                    lambda *call, heads=heads: heads.append(type(call[2]))
                )
                actual = step(adapter.patch(model, linear=linear, keep=keep))
                hook.remove()
                assert heads[0] is (torch.Tensor if linear else tuple)
                torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
            model.module.output_layer.gradient_accumulation_fusion = False
            torch.testing.assert_close(step(adapter.unpatch(model)), expected)
    head = model.module.output_layer
    head.config = copy.copy(head.config)
    head.config.defer_embedding_wgrad_compute = True
    with pytest.raises(ValueError, match="defer_embedding_wgrad_compute is set"):
        step(adapter.patch(model))
    type(model.module).forward = lambda self, labels: None
    with pytest.raises(RuntimeError, match=f"does not know megatron.core {core.__version__}"):
        adapter.patch(model)


if __name__ == "__main__":
    import torch.distributed as dist
    from launch import ranks

    with ranks():
        core.parallel_state.initialize_model_parallel(
            dist.get_world_size(), create_gloo_process_groups=False
        )
        check(dist.get_world_size())
