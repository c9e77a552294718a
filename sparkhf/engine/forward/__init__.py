"""Forward passes over one batch: sparkhf's packed encoder, transformers' own, and DeepSpeed's."""
