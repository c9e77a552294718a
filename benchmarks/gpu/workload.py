"""The model shapes, the tokenizer and the made-up texts of the GPU benchmark, and how it measures throughput."""

import random
import string

import numpy as np
import transformers

from benchmarks.common import time_call

MAX_LENGTH = 512
# Each value has the arguments of `AutoConfig.for_model`.
MODELS = {
    "DistilBERT": {"model_type": "distilbert"},
    "BERT-large": {
        "model_type": "bert",
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    },
}
REHEARSAL_MODELS = {
    "tiny": {
        "model_type": "bert",
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 128,
    }
}
# These are the tokens in a row at the percentiles 2.5, 7.5 and so on up to 97.5.
# "short" is SST-2's validation split (Socher et al. 2013), and "long" is IMDB's test split (Maas et al. 2011).
LENGTH_QUANTILES = {
    "short": [8, 11, 13, 15, 16, 18, 20, 21, 22, 24, 25, 26, 28, 29, 31, 33, 35, 39, 41, 47],
    "long": [66, 101, 136, 153, 163, 172, 182, 194, 208, 223, 242, 263, 287, 316, 356, 405, 467, 557, 707, 1003],
}


def make_tokenizer():
    """Returns a tokenizer like BERT's, and its words. They are made up, and about as long as English tokens."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    rng = random.Random(0)
    words = sorted({"".join(rng.choices(string.ascii_lowercase, k=rng.choice([3, 3, 4]))) for _ in range(30_000)})
    vocabulary = {token: token_id for token_id, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    word_piece = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    word_piece.normalizer = normalizers.BertNormalizer()
    word_piece.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    word_piece.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_piece,
        pad_token="[PAD]",
        model_max_length=MAX_LENGTH,
        model_input_names=["input_ids", "attention_mask"],
    )
    return tokenizer, words


def make_texts(words, length, total_tokens):
    """Returns random texts of that `length`, "short" or "long", and how many tokens each has after truncation."""
    quantiles = LENGTH_QUANTILES[length]
    rng = np.random.default_rng(0)
    row_count = int(total_tokens / np.mean(quantiles))
    quantile_positions = rng.uniform(-0.5, len(quantiles) - 0.5, row_count)
    token_counts = np.interp(quantile_positions, range(len(quantiles)), quantiles).round().astype(int)
    drawn_words = np.array(words, dtype=object)[rng.integers(len(words), size=token_counts.sum())]
    # Each row loses two words, since the tokenizer adds two special tokens.
    texts = [" ".join(row[2:]) for row in np.split(drawn_words, token_counts.cumsum()[:-1])]
    return texts, token_counts.clip(max=MAX_LENGTH)


def measure_throughput(run, rows, seconds, min_rows=64):
    """Returns the rows a second of `run`, a function of a list of rows.

    It is timed on as many rows as take about `seconds`. Shorter calls before that warm it up, and find that number.
    """
    row_count = min_rows
    while True:
        elapsed = time_call(run, rows[:row_count])
        is_warm = row_count > min_rows
        is_long_enough = elapsed >= seconds / 2 or row_count >= len(rows)
        if is_warm and is_long_enough:
            return min(row_count, len(rows)) / elapsed
        row_count = max(min_rows + 1, min(int(row_count * seconds / elapsed), 16 * row_count))
