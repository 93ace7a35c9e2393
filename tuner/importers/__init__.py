"""Read users' networks. TVM's importers make Relax of them, and its private parts stay here."""
