from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.sparse_encoder import modules as sparse
from torch import nn, randint, randn

from corpus_models import padding_mask


class _Pipeline(nn.Module):
    def __init__(self, *stages):
        super().__init__()
        self.stages = nn.ModuleList(stages)

    def forward(self, embeddings, mask):
        features = {"token_embeddings": embeddings, "attention_mask": mask, "sentence_lengths": mask.sum(1)}
        for stage in self.stages:
            features = stage(features)
        return features["sentence_embedding"]


class _Loss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss(_Embedded())

    def forward(self, first, second, labels):
        return self.loss([{"sentence_embedding": first}, {"sentence_embedding": second}], labels)


class _Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(8, 8)

    def forward(self, features):
        return {"sentence_embedding": self.dense(features["sentence_embedding"])}


def _tokens(batch, length):
    return randn(batch, length, 8), padding_mask(batch, length).long()


def _pairs(_, length):
    return randn(length, 8), randn(length, 8), randint(2, (length,))


def last_token_pooling():
    return _Pipeline(modules.Pooling(8, pooling_mode="lasttoken")), _tokens


def weighted_mean_pooling():
    return _Pipeline(modules.Pooling(8, pooling_mode="weightedmean"), modules.Normalize()), _tokens


def lstm():
    return _Pipeline(modules.LSTM(8, 4), modules.Pooling(8)), _tokens


def splade_pooling():
    return _Pipeline(sparse.SpladePooling("max")), _tokens


def sparse_auto_encoder():
    return _Pipeline(modules.Pooling(8), sparse.SparseAutoEncoder(8, 32, k=2, k_aux=4)), _tokens


def online_contrastive_loss():
    return _Loss(losses.OnlineContrastiveLoss), _pairs


def batch_hard_triplet_loss():
    return _Loss(losses.BatchHardTripletLoss), _pairs


def batch_all_triplet_loss():
    return _Loss(losses.BatchAllTripletLoss), _pairs


def cosent_loss():
    return _Loss(losses.CoSENTLoss), _pairs
