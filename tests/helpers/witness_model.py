"""Remote code for a test model: a BERT classifier that keeps a diary."""

import json
import os
import signal
import time
from contextlib import suppress

import torch
from transformers import BertConfig, BertForSequenceClassification


class WitnessConfig(BertConfig):
    model_type = "witness"


class WitnessForSequenceClassification(BertForSequenceClassification):
    config_class = WitnessConfig

    def __init__(self, config):
        super().__init__(config)
        self.record(event="load", folder=str(config.name_or_path), hub=os.environ.get("HF_HUB_OFFLINE"))

    def record(self, **entry):
        """Appends an entry to the diary, with the ids of this process and its parent."""
        with open(self.config.diary, "a") as diary:
            diary.write(json.dumps({**entry, "pid": os.getpid(), "daemon": os.getppid()}) + "\n")

    def rows_so_far(self):
        """Returns how many numbered rows the diary holds."""
        with open(self.config.diary) as diary:
            return sum('"ids": [2, 4' in line for line in diary)

    def forward(self, input_ids, attention_mask=None, token_type_ids=None, return_dict=None):
        if input_ids.numel() > getattr(self.config, "tokens_that_fit", 10**9):
            torch.empty(1 << 60, dtype=torch.uint8)
        for ids in input_ids.tolist():
            if ids[1:4] == getattr(self.config, "breaks_on", None):
                raise OSError("the machine is on fire")
            # Dies once, at the row that makes the diary this long.
            fuse = f"{self.config.diary}.fuse"
            if os.path.exists(fuse) and self.rows_so_far() >= self.config.dies_after:
                # Two workers can get here at once. The one that renames the fuse dies, and the other goes on.
                with suppress(FileNotFoundError):
                    os.rename(fuse, f"{fuse}.blown")
                    os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(getattr(self.config, "seconds_a_row", 0))
            self.record(event="row", ids=ids, threads=torch.get_num_threads())
        return super().forward(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
