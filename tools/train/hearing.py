"""A loss that counts what a listener would notice."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hopline.models.flow.tasks import WINDOW
from hopline.tools.train.voices import RATE


class AudibleError(nn.Module):
    """The difference in loudness in each critical band, with added sound counted over lost sound.

    It follows the outline of ITU-T P.862, the model behind PESQ, without its alignment stages.
    """

    bands: Tensor
    widths: Tensor
    threshold: Tensor

    def __init__(self) -> None:
        super().__init__()
        hertz = torch.fft.rfftfreq(WINDOW, 1 / RATE)
        bark = 13 * (0.00076 * hertz).atan() + 3.5 * (hertz / 7500).square().atan()
        band = (bark / 0.44).long().unique(return_inverse=True)[1]
        members = nn.functional.one_hot(band).float()
        centres = hertz @ members / members.sum(0)
        self.register_buffer("bands", members * (hertz > 90).float()[:, None])
        self.register_buffer("widths", torch.gradient(bark)[0] @ members)
        self.register_buffer("threshold", 0.4 + (450 / centres.clamp(min=30)) ** 6)

    def _loudness(self, energy: Tensor) -> Tensor:
        """Zwicker's law."""
        growth = (0.5 + 0.5 * energy / self.threshold) ** 0.23 - 1
        return 0.187 * (2 * self.threshold) ** 0.23 * growth.clamp(min=0)

    def _banded(self, spectra: Tensor, level_of: Tensor, level: float) -> Tensor:
        """Scaled by what brings `level_of` to `level` between 350 and 3250 Hz."""
        speech_power = level_of[..., 11:104].sum(-1).mean(-1) + 1e-12
        return spectra * (level / speech_power)[:, None, None] @ self.bands

    def _disturbances(self, heard: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """For each frame: all that is audibly wrong, and the part of it that is added sound."""
        loud_heard, loud_wanted = self._loudness(heard), self._loudness(wanted)
        masked = 0.25 * torch.minimum(loud_heard, loud_wanted)
        error = ((loud_heard - loud_wanted).abs() - masked).clamp(min=0) * self.widths
        added = (((heard + 50) / (wanted + 50)) ** 1.2).clamp(max=12)
        overall = (error.square().sum(-1) * self.widths.sum() + 1e-6).sqrt()
        return overall, (error * added * (added > 3)).sum(-1)

    def forward(self, heard: Tensor, wanted: Tensor) -> Tensor:
        """Takes power spectra. Any change of level or of tone counts."""
        bands = (self._banded(spectra, wanted, 2.5e8) for spectra in (heard, wanted))
        return _over_time(*self._disturbances(*bands), most=60)

    def adapted(self, heard: Tensor, wanted: Tensor) -> Tensor:
        """For a listener who gets used to a steady tone colour, and to changes of level."""
        heard, wanted = (self._banded(spectra, spectra, 2.5e9) for spectra in (heard, wanted))
        speaking = (wanted.sum(-1, keepdim=True) > 1e7).float()
        colours = [(bands * speaking).mean(1, keepdim=True) + 1000 for bands in (heard, wanted)]
        wanted = wanted * (colours[0] / colours[1]).clamp(0.01, 100)
        levels = [bands.sum(-1, keepdim=True) + 5e3 for bands in (heard, wanted)]
        gain = levels[1] / levels[0]
        gain = (0.8 * gain + 0.2 * torch.cat([gain[:, :1], gain[:, :-1]], 1)).clamp(3e-4, 5)
        emphasis = ((levels[1][..., 0] + 1e5) / 1e7) ** -0.04
        overall, intrusive = self._disturbances(heard * gain, wanted)
        return _over_time(overall * emphasis, intrusive * emphasis, most=45)


def _over_time(overall: Tensor, intrusive: Tensor, most: float) -> Tensor:
    """The worst moments of each syllable count most."""

    def pooled(frames: Tensor) -> Tensor:
        syllables = (frames.clamp(max=most).unfold(1, 20, 10) ** 6).mean(-1) + 1e-6
        return (syllables ** (1 / 3)).mean(-1).sqrt().mean()

    return 0.1 * pooled(overall) + 0.031 * pooled(intrusive)
