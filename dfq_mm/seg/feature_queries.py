"""Cross-attention from a deep stage to the first (DFQ, Eq. 10 to 12)."""

from mmcv.cnn.bricks import DropPath
from torch import Tensor, nn
from torch.nn import functional as F

from dfq_mm.engine.backbones.kernels import attention


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, heads: int, dropout: float = 0.0
) -> Tensor:
    """Eq. 12 for tokens ``[B, N, C]``."""
    queries, keys, values = (
        tokens.unflatten(-1, (heads, -1)).transpose(1, 2) for tokens in (queries, keys, values)
    )
    return attention(queries, keys, values, dropout_p=dropout).transpose(1, 2).flatten(2)


def window_means(features: Tensor, side: int) -> Tensor:
    """Average pooling that keeps the part windows at the edges."""
    window = [min(side, length) for length in features.shape[2:]]
    # There is no padding, but counting it gives wrong gradients at the edge when compiled.
    return F.avg_pool2d(features, window, ceil_mode=True, count_include_pad=False)


def _tokens(features: Tensor) -> Tensor:
    return features.flatten(2).transpose(1, 2)


def _grid(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


class FeatureQueryBlock(nn.Module):
    """A pre-norm block: the deep stage asks, the pooled first stage answers, then a Mix-FFN."""

    def __init__(
        self, channels: int, shallow: int, heads: int, pool: int, mlp_ratio: int, drop_path: float
    ) -> None:
        super().__init__()
        if channels % heads:
            raise ValueError(f"{heads} heads do not divide a stage of {channels} channels")
        self.heads, self.pool = heads, pool
        self.query_norm, self.shallow_norm = nn.LayerNorm(channels), nn.LayerNorm(shallow)
        # On tokens, a Linear is the 1×1 convolution.
        self.reduce = nn.Sequential(nn.Linear(shallow, shallow), nn.LayerNorm(shallow), nn.GELU())
        self.query, self.key_value = nn.Linear(channels, channels), nn.Linear(shallow, 2 * channels)
        self.project = nn.Linear(channels, channels)
        hidden = mlp_ratio * channels
        self.ffn_norm = nn.LayerNorm(channels)
        self.expand, self.contract = nn.Linear(channels, hidden), nn.Linear(hidden, channels)
        self.depthwise = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.drop_path = DropPath(drop_path)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, deep: Tensor, shallow: Tensor) -> Tensor:
        normed = _grid(self.shallow_norm(_tokens(shallow)), shallow)
        pooled = window_means(normed, self.pool)
        keys, values = self.key_value(self.reduce(_tokens(pooled))).chunk(2, dim=-1)
        tokens = _tokens(deep)
        attended = attend(self.query(self.query_norm(tokens)), keys, values, self.heads)
        tokens = tokens + self.drop_path(self.project(attended))
        mixed = _tokens(self.depthwise(_grid(self.expand(self.ffn_norm(tokens)), deep)))
        return _grid(tokens + self.drop_path(self.contract(F.gelu(mixed))), deep)
