"""How a model and its training are spread over the ranks: strategies, sync methods and memory savers."""
