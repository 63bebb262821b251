"""Fine-tune a pretrained text model with LoRA, on nodes that have no network.

    pip install transformers peft
    python examples/lora.py

Only the researcher downloads the model (all-MiniLM-L6-v2, 91 MB). Its frozen weights and its tokenizer travel once,
and only the adapters after that. The notes are synthetic: the task is to tell whether a symptom is present or denied.
"""

import random
import tempfile

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import fedmq

BASE = "sentence-transformers/all-MiniLM-L6-v2"


def adapted(model):
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"]))


class Negation(fedmq.TorchPlan):
    def model(self):
        return adapted(AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(self.assets["base"])))

    def data(self, source):
        table, tokenizer = source.frame(), AutoTokenizer.from_pretrained(self.assets["base"])
        tokens = tokenizer(list(table["note"]), padding=True, truncation=True, return_tensors="pt")
        return torch.utils.data.TensorDataset(tokens.input_ids, tokens.attention_mask, torch.tensor(table["present"]))

    def optimizer(self, model):
        return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], self.lr)

    def predict(self, model, batch):
        return model(input_ids=batch[0], attention_mask=batch[1]).logits, batch[2]

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(*self.predict(model, batch))


def notes(symptoms, seed):
    forms = {
        1: ["complains of {}", "{} since yesterday", "admitted with {}", "worsening {} overnight"],
        0: ["denies {}", "no {} reported", "{} has resolved", "negative for {}"],
    }
    rng = random.Random(seed)
    rows = [(rng.choice(forms[present]).format(rng.choice(symptoms)), present) for present in [0, 1] * 100]
    return pd.DataFrame(rows, columns=["note", "present"])


sites = {"lyon": notes(["chest pain", "fever", "nausea"], 0), "nice": notes(["cough", "dizziness", "a rash"], 1)}
pretrained = AutoModelForSequenceClassification.from_pretrained(BASE)
with tempfile.TemporaryDirectory() as base, fedmq.simulate(sites) as federation:
    pretrained.config.save_pretrained(base)
    AutoTokenizer.from_pretrained(BASE).save_pretrained(base)
    options = {"weights": adapted(pretrained), "assets": {"base": base}, "batch_size": 16, "holdout": 0.2}
    experiment = fedmq.Experiment(Negation(lr=0.005), federation.search("data"), **options)
    experiment.run(rounds=4)
    print("Megabytes sent in each round:", (experiment.history["bytes_up"] / 1e6).round(2).tolist())
    print(experiment.evaluate("accuracy"))
