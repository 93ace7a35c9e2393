"""Use Winograd's algorithm only where its rounding does no harm."""
