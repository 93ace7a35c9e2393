"""Programs as data: types, operators, indices, expressions, stages, nests and targets."""
