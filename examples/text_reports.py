"""Infer a room's temperature from what someone says about it, through a sentence encoder.

The encoder is all-MiniLM-L6-v2 (Apache 2.0), in its ONNX form. This script fetches it from Hugging
Face by name; the library itself downloads nothing.
"""

import argparse

import anyio
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import foerster_async as fa
from foerster_async import deterministic, dist, rng, sample

MODEL = "Xenova/all-MiniLM-L6-v2"
EDGES = [12, 18, 23, 28]
WORDS = [
    ["freezing", "icy", "bitterly cold", "frigid"],
    ["chilly", "cool", "a bit cold", "nippy"],
    ["comfortable", "pleasant", "just right", "fine"],
    ["warm", "a bit stuffy", "rather warm", "toasty"],
    ["boiling", "sweltering", "far too hot", "scorching"],
]
SENTENCES = [
    "It is {} in here.",
    "The room feels {}.",
    "My office is {} today.",
    "{}!",
    "I find it {}.",
]
NEW_REPORTS = [
    "Honestly, this place is freezing cold.",
    "Nice and comfortable.",
    "So hot in this room.",
]


async def room():
    temperature = yield sample("temperature", dist.Normal(20, 7))
    felt = yield sample("felt", dist.Normal(temperature, 2))
    choose = (yield rng()).choice
    word = choose(WORDS[np.searchsorted(EDGES, felt)])
    yield deterministic("report", choose(SENTENCES).format(word))


def load_encoder():
    settings = Tokenizer.from_pretrained(MODEL)
    settings.padding = None
    tokenizer = settings.compile()
    network = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def encode(text):
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        mean = network.run(None, inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    return fa.Encoder(id=MODEL, version="mean-pooled-1", encode=encode)


async def infer_temperatures(updates=None):
    encoder = await anyio.to_thread.run_sync(load_encoder)
    schema = {"report": fa.support.Embedding(384, encoder)}
    task = await fa.compile(room, targets=["temperature"], hidden=["felt"], schema=schema)
    fitted = await fa.train(task, budget=fa.Budget(updates=updates))
    return await fa.infer_many(fitted, {"report": NEW_REPORTS}, seed=0)


async def main(updates):
    for report, posterior in zip(NEW_REPORTS, await infer_temperatures(updates), strict=True):
        print(f"{report}\n{posterior.summary()}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int)
    anyio.run(main, parser.parse_args().updates)
