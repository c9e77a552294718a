"""The training loop of an embedder, whose loss compares all rows of a step, whichever rank has embedded them.

The ranks share out a batch's distinct texts, and gather each other's embeddings. Each then computes the loss of the
whole batch, with gradients for its own texts only. Those add up to the gradient of a single process.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparkhf.tasks.objectives.embedders import Pair
from sparkhf.tasks.objectives.metrics import Metrics
from sparkhf.tasks.sentence.pairs import PairEmbedding
from sparkhf.tasks.text import as_text
from sparkhf.training.loop import TrainingLoop
from sparkhf.training.schedule import assign_rows
from sparkhf.training.shards import Example, RawInput
from sparkhf.training.steppers import AccumulationPass

# Before they are tokenized, texts are shared out by their characters, of which a token has about this many.
CHARACTERS_PER_TOKEN = 5


class Text(NamedTuple):
    """A text to embed. As a query it may have another prompt than as a document."""

    content: str
    is_query: bool


class Share(NamedTuple):
    """The texts that a rank embeds in one pass: their indices in the batch, and their model inputs."""

    indices: list[int]
    model_inputs: list[Any]


def index_texts(rows: Sequence[Example]) -> tuple[list[Text], list[Pair]]:
    """Returns the distinct texts of the rows, and each row as indices into them."""
    index_of: dict[Text, int] = {}
    indices_by_row = []
    for row in rows:
        assert isinstance(row.input, RawInput)
        texts = [Text(as_text(cell.as_py()), is_query=column == 0) for column, cell in enumerate(row.input.scalars)]
        indices_by_row.append([index_of.setdefault(text, len(index_of)) for text in texts])
    texts = list(index_of)
    pairs = [
        Pair(query, tuple(others), row.label["value"], index_of.get(Text(texts[query].content, is_query=False)))
        for row, (query, *others) in zip(rows, indices_by_row, strict=True)
    ]
    return texts, pairs


class EmbedderLoop(TrainingLoop):
    """Trains an embedder on one rank."""

    def _accumulation_passes(self, rows: list[Example]) -> list[AccumulationPass]:
        texts, pairs = index_texts(rows)
        shares = self._shares_of_this_rank(texts, passes=self.settings.gradient_accumulation)
        seeds = torch.randint(2**62, (len(shares),)).tolist()

        def embed(module: nn.Module, number: int) -> Tensor:
            # The seed gives a pass the same dropout each time that it is run.
            torch.manual_seed(seeds[number])
            share = shares[number]
            # A rank with no texts must still take part in the gradient exchange, with one that counts for nothing.
            model_inputs = share.model_inputs or self._encode(texts[:1])
            return module(model_inputs)[: len(share.indices)]

        # With several passes, each needs the embeddings of the later ones too. So all are first run without gradients,
        # as in GradCache (Gao et al., 2021).
        cached_embeddings = None
        if len(shares) > 1:
            with torch.no_grad():
                embeddings = torch.cat([embed(self.stepper.module, number) for number in range(len(shares))])
            cached_embeddings = self._gather([index for share in shares for index in share.indices], embeddings)

        def compute_loss(number: int, module: nn.Module) -> Tensor:
            indices = shares[number].indices
            own = embed(module, number)
            gathered = self._gather(indices, own.detach()) if cached_embeddings is None else cached_embeddings
            embeddings = gathered.index_copy(0, torch.tensor(indices, dtype=torch.long, device=own.device), own)
            loss = self.objective.loss(embeddings, pairs, weighted=True) / len(pairs)
            # Every pass of every rank has the whole loss. It keeps the whole gradient, and reports only its share.
            return loss - loss.detach() * (1 - 1 / (self.group.size * len(shares)))

        return [partial(compute_loss, number) for number in range(len(shares))]

    def _shares_of_this_rank(self, texts: Sequence[Text], passes: int) -> list[Share]:
        """Returns this rank's texts for each pass, the longest first. A share may be empty."""
        most_characters = CHARACTERS_PER_TOKEN * self.learner.task.max_length
        lengths = [min(len(text.content), most_characters) + 1 for text in texts]
        assigned = assign_rows(lengths, rank=self.group.rank, ranks=self.group.size, passes=1)[0]
        shares = []
        for number in range(passes):
            # Each pass takes long and short texts, since it is the largest pass that decides the memory.
            indices = assigned[number::passes]
            model_inputs = self._encode([texts[index] for index in indices])
            order = sorted(range(len(indices)), key=lambda place: -model_inputs[place].size)
            shares.append(Share([indices[place] for place in order], [model_inputs[place] for place in order]))
        return shares

    def _encode(self, texts: Sequence[Text]) -> list[Any]:
        """Returns the model input of each text."""
        task = self.learner.task
        assert isinstance(task, PairEmbedding)
        prepared_by_role = {}
        for is_query in {text.is_query for text in texts}:
            contents = [text.content for text in texts if text.is_query == is_query]
            prepared_by_role[is_query] = iter(task.encode_texts(contents, is_query))
        return [next(prepared_by_role[text.is_query]).model_inputs[0] for text in texts]

    def _gather(self, indices: list[int], embeddings: Tensor) -> Tensor:
        """Returns the embeddings of all ranks' texts in the order of the batch, given this rank's."""
        indices_by_rank, arrays = zip(*self.group.gather((indices, embeddings.cpu().numpy())), strict=True)
        order = torch.tensor([index for rank_indices in indices_by_rank for index in rank_indices]).argsort()
        return torch.cat([torch.from_numpy(array) for array in arrays])[order].to(embeddings.device)

    def _model_inputs(self, rows: list[Example]) -> list[Any]:
        return self._encode(index_texts(rows)[0])

    @torch.no_grad()
    def _validate(self) -> Metrics:
        """Returns the metrics of the validation rows as one batch, so that each query is ranked against all texts."""
        self.stepper.module.eval()
        validation = self.spec.validation
        texts, pairs = index_texts(next(validation.batches(len(validation), seed=0, epoch=0)))
        (share,) = self._shares_of_this_rank(texts, passes=1)
        outputs = self._forward_in_lockstep(share.model_inputs or self._encode(texts[:1]))
        embeddings = self._gather(share.indices, torch.cat(outputs)[: len(share.indices)])
        return self._epoch_metrics(self.objective.validate(self.learner.task, [], embeddings, pairs))
