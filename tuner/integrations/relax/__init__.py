"""The tuner as a pass in TVM's pipelines."""
