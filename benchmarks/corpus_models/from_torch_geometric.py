import torch
from torch import nn, randint, randn
from torch_geometric import nn as gnn


def _graph(graphs, length):
    nodes = graphs * length
    return randn(nodes, 4), randint(nodes, (2, 2 * nodes))


def _owners(graphs, length):
    """The graph of each node. Each graph has at least one."""
    return torch.cat([torch.arange(graphs), randint(graphs, (graphs * (length - 1),))]).sort()[0]


def _sets(graphs, length):
    return randn(graphs * length, 4), _owners(graphs, length)


def _batch(graphs, length):
    return *_graph(graphs, length), _owners(graphs, length)


class _Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = gnn.GINConv(nn.Linear(4, 4)), nn.Linear(4, 2)

    def forward(self, x, edges, batch):
        return self.head(gnn.global_mean_pool(self.conv(x, edges), batch))


class _Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def forward(self, x, edges, batch):
        return self.pool(x, edges, batch=batch)[0]


def gcn():
    return gnn.GCNConv(4, 4), _graph


def gat():
    return gnn.GATConv(4, 4, heads=2), _graph


def sage():
    return gnn.SAGEConv(4, 4), _graph


def cheb():
    return gnn.ChebConv(4, 4, K=3), _graph


def appnp():
    return gnn.APPNP(K=2, alpha=0.1), _graph


def transformer_conv():
    return gnn.TransformerConv(4, 4, heads=2), _graph


def rgcn():
    return gnn.RGCNConv(4, 4, 3), lambda b, n: (*_graph(b, n), randint(3, (2 * b * n,)))


def gps():
    return gnn.GPSConv(4, None, heads=2, norm=None), _batch


def gin_classifier():
    return _Classifier(), _batch


def top_k_pooling():
    return _Pooled(gnn.TopKPooling(4)), _batch


def graph_norm():
    return gnn.GraphNorm(4), _sets


def instance_norm():
    return gnn.InstanceNorm(4), _sets


def attentional_aggregation():
    return gnn.aggr.AttentionalAggregation(nn.Linear(4, 1)), _sets


def median_aggregation():
    return gnn.aggr.MedianAggregation(), _sets


def sort_aggregation():
    return gnn.aggr.SortAggregation(k=3), _sets
