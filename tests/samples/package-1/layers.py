"""The layers that are left to torch, written by nltsp."""

import torch


def _strided(array, shape, strides, offset):
    """A view of a dense array, which may itself be a part of a larger one."""
    if 0 in shape:
        return array.new_empty(shape)
    return array.as_strided(shape, strides, array.storage_offset() + offset)


def _taken(array, addresses):
    """The elements at these addresses. One that lies outside the array is never used."""
    if not array.numel():
        return array.new_zeros(addresses.shape)
    picked = array.reshape(-1).index_select(0, addresses.clamp(0, array.numel() - 1).reshape(-1))
    return picked.view(addresses.shape)


# 'matmul 16\xd716 over 32'
def task_0(x, w, y):
    if not y.numel():
        return
    _1_ = x.reshape([16, 32])
    _2_ = _1_.reshape([16, 32])
    _3_ = w.reshape([32, 16])
    _4_ = _3_.reshape([32, 16])
    _5_ = torch.mm(_2_, _4_)
    _6_ = _5_.reshape([16, 16])
    _7_ = _6_.contiguous()
    _8_ = _7_.reshape([16, 16])
    _9_ = torch.tanh(_8_, out=y.view([16, 16]))
