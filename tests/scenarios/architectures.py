"""Builds any transformers model small, and compares its training with plain PyTorch's."""

import peft
import torch
import torch.distributed as dist
import transformers

from tests.reference import assert_same_gradients, backward_on_both, sgd

# The names under which configs keep each size.
SMALL = {
    1: "n_group topk_group num_groups n_groups mamba_n_groups first_k_dense_replace",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "linear_num_key_heads linear_num_value_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads n_mamba_heads",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim state_size ssm_state_size mamba_d_state patch_size "
    "chunk_size mamba_chunk_size",
    16: "head_dim d_kv d_head v_head_dim qk_head_dim kv_channels kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim "
    "linear_key_head_dim linear_value_head_dim image_size hidden_size_per_layer_input",
    32: "hidden_size n_embd d_model dim embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "attention_hidden_size lru_width",
    64: "intermediate_size ffn_dim d_ff dff d_inner n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size mamba_d_ssm",
    99: "vocab_size vocab_size_per_layer_input",
    128: "max_position_embeddings n_positions",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
# These models write their weights in forward. At small sizes, their default settings would change no value.
WRITING = {
    "gemma3n_text": {"altup_coef_clip": 0.01, "num_kv_shared_layers": 0, "intermediate_size": 64},
    "rwkv": {"rescale_every": 1},
}


def small_settings(config, keep=()):
    """Keywords that rebuild `config` with small sizes, but for those named in `keep`."""
    settings = {}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = {"model_type": value.model_type, **small_settings(value, keep)}
        elif key in SIZES and key not in keep and isinstance(value, int):
            settings[key] = SIZES[key]
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            settings[key] = min(value, 1)
    return settings


def with_lora(module):
    """Random adapters on every linear layer. PEFT's default of zeros would leave half of the gradients zero."""
    torch.manual_seed(0)
    return peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def cast_as_laid_out(reference, layout):
    """Gives each of a plain model's parameters the dtype that the wrapped model computes it in."""
    for bucket in layout.buckets:
        for member in bucket.members:
            parameter = reference.get_parameter(member.name)
            parameter.data = parameter.data.to(bucket.compute_dtype)


def text_for(step, rank):
    tokens = torch.randint(3, 90, (2, 6 + rank), generator=torch.Generator().manual_seed(1000 * step + rank))
    return {"input_ids": tokens, "labels": tokens.clone()}


def loss_on(batch_for):
    def loss_of(model, step, rank):
        torch.manual_seed(1000 * step + rank)  # The model and the reference get the same dropout.
        return model(**batch_for(step, rank)).loss.mean()

    return loss_of


def train_alike(model, reference, loss_of, checkpointing):
    """Two steps, the second with the model's own activation checkpointing if asked."""
    optimizers = [sgd(each.parameters()) for each in (model, reference)]
    for step in range(2):
        for each in (model, reference) if step and checkpointing else ():
            each.gradient_checkpointing_enable()
        backward_on_both(model, reference, step, loss_of)
        assert_same_gradients(model, reference)
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                torch.testing.assert_close(whole := ours.whole(), theirs.cpu())
                theirs.copy_(whole)  # Or rounding could send a token to another expert in the next step.


def backward_alike_in_bf16(model, reference, loss_of):
    """The loss has the same bits. Only the sum of the ranks' gradients may be rounded, once for each rank."""
    size = dist.get_world_size()
    loss = loss_of(model, 0, dist.get_rank())
    loss.backward()
    by_rank = []
    for rank in range(size):
        plain_loss = loss_of(reference, 0, rank)
        if rank == dist.get_rank():
            torch.testing.assert_close(loss, plain_loss, rtol=0, atol=0)
        plain_loss.backward()
        by_rank.append([each.grad for each in reference.parameters()])
        reference.zero_grad()
    for (name, parameter), *gradients in zip(model.named_parameters(), *by_rank, strict=True):
        parts = [each.float().cpu() for each in gradients if each is not None]
        assert (parameter.grad is not None) == bool(parts), name
        if parts and parameter.numel():
            tolerance = size * max(part.abs().max().item() for part in parts) * 2**-8
            difference = (parameter.grad.whole() - sum(parts) / size).abs().max().item()
            assert difference <= tolerance, f"the gradient of {name} is off by {difference}, more than {tolerance}"
    model.zero_grad()
