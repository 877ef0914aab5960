from torch import nn

from .toy_functions import SQUASHES, Limiter, by_another_name, doubled, shift


class Base(nn.Module):
    def forward(self, x):
        if x.max() > 0.5:
            x = x * 0.75
        return x


class Block(Base):
    SCALE = 3

    def __init__(self, config):
        super().__init__()
        self.config, self.limiter, self.bound = config, Limiter(), self.nudge
        self.linear, self.act = nn.Linear(config.hidden_size, config.hidden_size), nn.LeakyReLU()

    def nudge(self, x, scale=SCALE):
        if self.training:
            from toy_kernels import fused  # An optional package, which nobody has

            return fused(x)
        if x.std() > 1:
            x = self.act(x) / scale
        return x

    @doubled
    def plain(self, x):
        return next(iter(map(shift, [x])))

    @by_another_name
    def mixed(self, x):
        return self.linear(x)

    def forward(self, x):
        squash = SQUASHES[self.config.squash]
        x = squash(super().forward(x)) * self.config.gain
        assert isinstance(self, Block) and squash is SQUASHES[self.config.squash]
        return self.mixed(self.plain(self.bound(Limiter.flip(self.limiter.limit(self.limiter(x))))))
