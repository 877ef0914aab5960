from transformers import PretrainedConfig


class ToyConfig(PretrainedConfig):
    model_type = "toy"

    def __init__(self, vocab_size=30, hidden_size=8, squash="clip", gain=1.5, **kwargs):
        self.vocab_size, self.hidden_size, self.squash, self.gain = vocab_size, hidden_size, squash, gain
        super().__init__(**kwargs)
