"""Small models of tokens, and the plain loop that generates with one."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH = 50, 16


def rotated(x):
    angles = torch.arange(x.shape[-2])[:, None] * torch.logspace(0, -2, x.shape[-1] // 2)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


class Attention(nn.Module):
    def __init__(self, rotary=True):
        super().__init__()
        self.project, self.rotary = nn.Linear(WIDTH, 3 * WIDTH), rotary

    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        q, k = (rotated(q), rotated(k)) if self.rotary else (q, k)
        return x + 3 * F.scaled_dot_product_attention(3 * q, k, v, is_causal=True)


class Transformer(nn.Module):
    def __init__(self, layers=1):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.Sequential(*(Attention() for _ in range(layers)))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


class Recurrent(nn.Module):
    """It takes one id more than it gives, and pads its start with that."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(VOCABULARY + 1, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3)
        self.gru, self.head = nn.GRU(WIDTH, WIDTH, batch_first=True), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(F.pad(tokens, (2, 0), value=VOCABULARY))
        return self.head(8 * self.gru(self.conv(x.mT).mT)[0])


class Translator(nn.Module):
    """Learned positions, and cross-attention whose weights it gives too."""

    POSITIONS = 24

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.positions = nn.Parameter(torch.randn(self.POSITIONS, WIDTH))
        self.attention, self.keys_and_values = Attention(rotary=False), nn.Linear(40, 2 * WIDTH)

    def forward(self, tokens, source, is_real):
        x = self.attention(self.embed(tokens) + self.positions[: tokens.shape[1]])
        k, v = self.keys_and_values(source).chunk(2, -1)
        weights = (x @ k.mT).masked_fill(~is_real, -torch.inf).softmax(-1)
        return self.head(x + 4 * weights @ v), weights


def seeded(make, *args, **options):
    torch.manual_seed(0)
    return make(*args, **options).eval()


@torch.no_grad()
def logits_of(model, tokens, **context):
    result = model(torch.tensor([tokens]), **context)
    return (result if isinstance(result, torch.Tensor) else result[0])[0]


def greedy(model, prompt, count, **context):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(model, tokens, **context)[-1].argmax()))
    return tokens[len(prompt) :]


def some_tokens(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (count,), generator=generator).tolist()
