"""A checkpoint's own code, in several files. Each blocker is reached by another route."""

from torch import nn
from transformers import PreTrainedModel

from .configuration_toy import ToyConfig
from .toy_functions import clip
from .toy_layers import Block


class ToyModel(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.block = nn.Embedding(config.vocab_size, config.hidden_size), Block(config)
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, input_ids):
        return clip(self.block(self.embed(input_ids))) * (2 if type(self.block) is Block else 3)
