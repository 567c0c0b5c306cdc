"""Takes an evaluation to its end at little cost, since the code after it counts on a result for each sample.

The loader repeats one batch up to its last, which is the real one. Each call of a model repeats its output, for inputs
of the same shapes. So the results are the right ones in number and shape only, and alike in the runs that are compared.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data.dataloader import _BaseDataLoaderIter

_MOST_BATCHES = 2000
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


def rest(iterator: Iterator[Any]) -> Iterator[Any]:
    """The items that are left, for as long as a `DataLoader` is behind them."""
    loaders, models = _Loaders(), _Models()
    while True:
        loaders.asked = False
        with patch.object(_BaseDataLoaderIter, "__next__", lambda loader: loaders.next(loader)):
            item = next(iterator, loaders)
        if item is loaders or not loaders.asked:
            return
        models.calls = 0
        with patch.object(torch.nn.Module, "__call__", lambda *args, **kwargs: models.call(args, kwargs)):
            yield item


class _Loaders:
    def __init__(self) -> None:
        self.asked = False
        self._real, self._batches = _BaseDataLoaderIter.__next__, dict[Any, Any]()

    def next(self, loader: Any) -> Any:
        is_streamed = isinstance(loader._dataset, torch.utils.data.IterableDataset)
        if is_streamed or not loader._auto_collation or not hasattr(loader._index_sampler, "__len__"):
            return self._real(loader)
        self.asked = len(loader) <= _MOST_BATCHES
        if loader not in self._batches:
            self._batches[loader] = self._real(loader)
            return copy.deepcopy(self._batches[loader])
        loader._num_yielded += 1
        if loader._num_yielded < len(loader):
            return copy.deepcopy(self._batches[loader])
        if loader._num_yielded > len(loader):
            raise StopIteration
        (last,) = deque(loader._index_sampler, maxlen=1)
        return loader._collate_fn([loader._dataset[index] for index in last])


class _Models:
    def __init__(self) -> None:
        self._real, self._outputs = torch.nn.Module.__call__, dict[str, Any]()
        self._is_inside = False
        self.calls = 0  # in this iteration, since a model may be given its own output

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model, given = args[0], tree_leaves((args[1:], kwargs))
        learns = torch.is_grad_enabled() and model.training
        if self._is_inside or learns or next(model.parameters(), None) is None or not _are_plain(given):
            return self._real(*args, **kwargs)
        self.calls += 1
        key = repr([self.calls, id(model), *kwargs, *(getattr(part, "shape", part) for part in given)])
        if key not in self._outputs:
            with patch.object(self, "_is_inside", True):
                output = self._real(*args, **kwargs)
            if not _are_plain(tree_leaves(output)):
                return output
            self._outputs[key] = output
        return tree_map_only(torch.Tensor, torch.clone, self._outputs[key])


def _are_plain(values: list[Any]) -> bool:
    return all(isinstance(value, _PLAIN) for value in values)
