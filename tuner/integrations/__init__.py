"""The tuner inside other programs: `torch.compile` and TVM's pipelines."""
