"""Make one package of a network for an NPU or a GPU, from its tasks' kernels and from torch.

run ─▶ building ─▶ choosing: what torch does faster ─▶ checking
           └▶ torch_layers, attention
"""
