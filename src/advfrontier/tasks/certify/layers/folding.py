"""Merging each linear node that has one reader into that reader, so that bounds pass over fewer values."""

from collections import Counter
from dataclasses import replace

import torch

from advfrontier.tasks.certify.layers.maps import LinearMap, Scale
from advfrontier.tasks.certify.layers.network import INPUT, Affine, Network


def folded(network: Network) -> Network:
    nodes = dict(network.nodes)
    readers = Counter(source for node in nodes.values() for source in node.sources)
    for place, node in network.nodes.items():
        if not isinstance(node, Affine):
            continue
        terms, bias = [], node.bias
        for source, outer in node.terms:
            inner = nodes[source]
            if source != INPUT and readers[source] == 1 and type(inner) is Affine:
                merged = [(first, _composed(outer, linear)) for first, linear in inner.terms]
                if len(whole := [(first, one) for first, one in merged if one is not None]) == len(merged):
                    if torch.as_tensor(inner.bias).any():
                        bias = bias + outer(torch.zeros(1, inner.size).double() + inner.bias)[0]
                    terms += whole
                    del nodes[source]
                    continue
            terms.append((source, outer))
        nodes[place] = replace(node, terms=tuple(terms), bias=bias)
    return replace(network, nodes=nodes)


def _composed(outer: LinearMap, inner: LinearMap) -> LinearMap | None:
    """One map for both, if it is no dearer than either."""
    if type(outer) is LinearMap or type(inner) is LinearMap:
        return inner if type(outer) is LinearMap else outer
    if isinstance(outer, Scale):
        return inner.scaled(outer.factors)
    return outer.of_scaled(inner.factors) if isinstance(inner, Scale) else None
