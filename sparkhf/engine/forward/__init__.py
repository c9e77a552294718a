"""Forward passes over one batch: sparkhf's padding-free packed encoder, transformers' models, and DeepSpeed's."""
