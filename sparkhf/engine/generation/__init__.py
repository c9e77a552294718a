"""Text generation: the backends that run a language model a token at a time, and the choice between them."""
