"""An independent compiler for the TileLang tile language."""
