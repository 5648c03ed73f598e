"""SASRec on `scaled_dot_product_attention`."""

from torch.nn import functional


def compute_loss(encoder, batch, targets):
    model, table = encoder.backbone, encoder.table.weight
    x = batch.at_clicks(batch.embed_nodes(encoder))
    z = model.dropout(model.norm(x + model.position[: x.shape[1]]))
    for block in model.blocks:
        qkv = (block.query(z), *block.key_value(z).chunk(2, 2))
        attended = functional.scaled_dot_product_attention(
            *(part.unflatten(2, (block.heads, -1)).transpose(1, 2) for part in qkv),
            dropout_p=block.attention_dropout.p * model.training,
            is_causal=True,
        )
        z = block.attention_norm(z + block.dropout(block.output(attended.transpose(1, 2).flatten(2))))
        z = block.output_norm(z + block.dropout(block.feed_forward(z)))
    return functional.cross_entropy(batch.select_last(z) @ table.T, targets)
