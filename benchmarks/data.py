"""The public datasets that the benchmarks read, and the flag --data, which names their folder.

Each split is one Parquet file, at `<folder>/<dataset>/<split>.parquet`.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from benchmarks import ROOT

FOLDER_VARIABLE = "SPARKHF_DATA"
DEFAULT_FOLDER = ROOT.parent / "shared" / "data"


@dataclass(frozen=True)
class Dataset:
    """What a user needs to know to make a dataset's Parquet files.

    Attributes:
        credit: The dataset's name, and who made it.
        columns: The columns that the benchmarks read.
        repository: A GitHub repository that has the dataset, in its original format.
        path: The dataset's files in that repository.
    """

    credit: str
    columns: str
    repository: str
    path: str

    @property
    def source(self):
        return f"https://github.com/{self.repository} ({self.path})"


DATASETS = {
    "ag_news": Dataset(
        credit="AG News, by Zhang, Zhao and LeCun (2015)",
        columns="text, label",
        repository="mhjabreel/CharCnn_Keras",
        path="data/ag_news_csv/test.csv",
    ),
    "cola": Dataset(
        credit="CoLA, by Warstadt, Singh and Bowman (2019), in GLUE's version",
        columns="sentence, label",
        repository="F0restL1n/BERT",
        path="glue_data/CoLA/",
    ),
    "conll2003": Dataset(
        credit="CoNLL-2003, by Tjong Kim Sang and De Meulder (2003)",
        columns="tokens, ner_tags (IOB2 strings)",
        repository="synalp/NER",
        path="corpus/CoNLL-2003/eng.testa",
    ),
    "dialogsum": Dataset(
        credit="DialogSum, by Chen, Liu, Chen and Zhang (2021)",
        columns="dialogue, summary",
        repository="cylnlp/dialogsum",
        path="DialogSum_Data/dialogsum.test.jsonl",
    ),
    "flowers": Dataset(
        credit="Flower photos, by the TensorFlow team (2019) and Flickr photographers",
        columns="image (JPEG bytes)",
        repository="nairshanker/Final_RICEproject_ImageRecognition_flowers",
        path="flower_photos/",
    ),
    "imdb": Dataset(
        credit="IMDB reviews, by Maas et al. (2011)",
        columns="text",
        repository="PVidyadhar/Detection-of-Fraud-apps-using-Sentiment-Analysis",
        path="aclImdb/test/",
    ),
    "iwslt15_en_vi": Dataset(
        credit="IWSLT 2015 English to Vietnamese, by Cettolo et al. (2015)",
        columns="translation (a struct of en and vi)",
        repository="quockhuongtrann/preprocess_IWSLT15",
        path="data15/",
    ),
    "librivox": Dataset(
        credit="A LibriVox reading, cut and transcribed by the CMU Sphinx project",
        columns="audio (WAV bytes)",
        repository="cmusphinx/pocketsphinx",
        path="test/data/librivox/",
    ),
    "spoken_digits": Dataset(
        credit="The Free Spoken Digit Dataset, by Zohar Jackson and contributors",
        columns="audio (WAV bytes)",
        repository="Jakobovski/free-spoken-digit-dataset",
        path="recordings/",
    ),
    "squad": Dataset(
        credit="SQuAD v1.1, by Rajpurkar et al. (2016)",
        columns="id, title, context, question, answers (a struct with the list text)",
        repository="ngoquanghuy99/SQuAD-T5",
        path="data/dev-v1.1.json.zip",
    ),
    "sst2": Dataset(
        credit="SST-2, by Socher et al. (2013), in GLUE's version",
        columns="sentence, label",
        repository="F0restL1n/BERT",
        path="glue_data/SST-2/",
    ),
    "wikitext2": Dataset(
        credit="WikiText-2, by Merity et al. (2016)",
        columns="text",
        repository="pytorch/examples",
        path="word_language_model/data/wikitext-2/test.txt",
    ),
    "wmt22_en_de": Dataset(
        credit="WMT22 English to German, by Kocmi et al. (2022)",
        columns="translation (a struct of en and de)",
        repository="wmt-conference/wmt22-news-systems",
        path="txt/sources/ and txt/references/",
    ),
    "wnut_17": Dataset(
        credit="WNUT 17, by Derczynski et al. (2017)",
        columns="tokens, ner_tags (IOB2 strings)",
        repository="leondz/emerging_entities_17",
        path="wnut17train.conll and emerging.dev.conll",
    ),
}


def add_data_argument(parser, files):
    """Adds --data to the parser, and ends its help with the source of each of the benchmark's `files`."""
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        default=os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER,
        help=f"the folder of the datasets (default: ${FOLDER_VARIABLE} if it is set; now %(default)s)",
    )
    parser.epilog = f"Parquet files that it reads from the data folder:\n{_describe_files(files)}"


def require_files(parser, folder, files):
    """Exits with a usage error if any of the `files` is not in the folder. The error says where to get each."""
    missing = [file for file in files if not (folder / file).exists()]
    if missing:
        parser.error(
            f"These Parquet files are missing from the data folder {folder}:\n{_describe_files(missing)}\n"
            f"Make them from their sources, or name another folder with --data or {FOLDER_VARIABLE}. "
            'The section "Data" of docs/benchmark.md describes each.'
        )


def _describe_files(files):
    descriptions = []
    for file in sorted(set(files)):
        dataset = DATASETS[Path(file).parent.name]
        descriptions.append(
            f"  {file}\n    {dataset.credit}\n    Columns: {dataset.columns}\n    Source: {dataset.source}"
        )
    return "\n".join(descriptions)


def read_sample(path, rows=None):
    """Returns that many random rows of a Parquet file, or all of them shuffled. Every run draws the same ones."""
    table = pd.read_parquet(path)
    return table.sample(min(rows or len(table), len(table)), random_state=0)


def read_distinct_texts(path, column, rows):
    """Returns that many random texts of a column, without duplicates, since sparkhf scores equal rows only once."""
    texts = pd.read_parquet(path)[column].drop_duplicates()
    return texts.sample(frac=1, random_state=0)[:rows].tolist()
