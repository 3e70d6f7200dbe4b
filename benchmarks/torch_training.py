"""A graphrt job's steps, taken by PyTorch: the same first weights, batches and rates."""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterator
from pathlib import Path


def stage(job, folder: Path) -> None:
    """Write what `steps` needs, so that its process need not hold graphrt."""
    from safetensors.numpy import save_file

    from graphrt.train import naming

    for name, data in job.files.items():
        (folder / name).write_bytes(data)
    save_file(naming.tensors(job.network, job.model_type), folder / "model.safetensors")
    count, batch = job.options.length(job.data.size), job.data.batches(job.options)
    plan = [(batch(step)[0], job.options.rate(step, count)) for step in range(count)]
    (folder / "plan").write_bytes(pickle.dumps((vars(job.options), plan, job.data.held_out)))


def steps(folder: Path, score_every: int) -> Iterator[dict[str, float]]:
    """Batches are padded to their longest, and logits are worked out only at the masks."""
    import torch
    import transformers as tf

    options, plan, held_out = pickle.loads((folder / "plan").read_bytes())
    config = tf.AutoConfig.from_pretrained(folder)
    if options["dropout"] is not None:
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = options["dropout"]
    model = getattr(tf, config.architectures[0]).from_pretrained(folder, config=config)
    groups = [
        {"params": [x for x in model.parameters() if (x.ndim > 1) == decays]}
        | {"weight_decay": options["weight_decay"] * decays}
        for decays in (True, False)
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)

    def scores(batch: list) -> dict:
        def padded(rows: list) -> torch.Tensor:
            return torch.nn.utils.rnn.pad_sequence([torch.tensor(x) for x in rows], True)

        def joined(key: str) -> torch.Tensor:
            return torch.tensor([x for each in batch for x in each[key]])

        given = {
            "input_ids": padded([x["ids"] for x in batch]),
            "token_type_ids": padded([x["segments"] for x in batch]),
            "attention_mask": padded([[1] * len(x["ids"]) for x in batch]),
        }
        if "masks" in batch[0]:
            hidden, pooled = model.bert(**given)[:2]
            rows = [n for n, each in enumerate(batch) for _ in each["masks"]]
            words, follows = model.cls(hidden[rows, joined("masks")], pooled)
            tasks = {
                "masked_": (words, joined("fill_mask")),
                "next_": (follows, joined("classify")),
            }
        else:
            tasks = {"": (model(**given).logits, joined("classify"))}
        found = {}
        for name, (logits, targets) in tasks.items():
            found[f"{name}loss"] = torch.nn.functional.cross_entropy(logits, targets)
            found[f"{name}accuracy"] = (logits.argmax(-1) == targets).float().mean()
        return found

    for step, (batch, rate) in enumerate(plan, 1):
        began = time.perf_counter()
        for group in optimiser.param_groups:
            group["lr"] = rate
        model.train()
        found = scores(batch)
        sum(x for name, x in found.items() if name.endswith("loss")).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), options["clip"])
        optimiser.step()
        optimiser.zero_grad()
        entry = {name: x.item() for name, x in found.items()}
        entry |= {"step": step, "seconds": time.perf_counter() - began}
        if held_out and (step % score_every == 0 or step == len(plan)):
            model.eval()
            for first in range(0, len(held_out), 32):
                with torch.no_grad():
                    found = scores(part := held_out[first : first + 32])
                for name, x in found.items():
                    key = "fill_mask" if name.startswith("masked") else "classify"
                    mine, whole = (sum(len(x[key]) for x in some) for some in (part, held_out))
                    name = f"held_out_{name}"
                    entry[name] = entry.get(name, 0) + x.item() * mine / whole
        yield entry
