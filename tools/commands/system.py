"""`hopline devices` and `hopline doctor`"""

from __future__ import annotations

from hopline.tools import console


def devices() -> None:
    """List microphones and speakers. Choose one with mic:NAME or speaker:NAME."""
    from hopline.media.devices import portaudio

    library, numbers = portaudio(), ("number", "inputs", "outputs", "rate Hz")
    rows = console.table(numbers[0], "name", *numbers[1:], "system", "default", right=numbers)
    for each in library.query_devices():
        defaults = zip(("mic", "speaker"), library.default.device, strict=True)
        counts = (
            each["max_input_channels"],
            each["max_output_channels"],
            round(each["default_samplerate"]),
        )
        rows.add_row(
            str(each["index"]),
            each["name"],
            *map(str, counts),
            library.query_hostapis(each["hostapi"])["name"],
            ", ".join(role for role, index in defaults if index == each["index"]),
        )
    console.show(rows if rows.row_count else "There are no sound devices. See `hopline doctor`.")


def doctor() -> None:
    """Check what works on this machine, with a fix for what does not."""
    from hopline.tools.doctor import findings

    rows, fixes = console.table("part", "state", "details"), []
    for part, state, details in findings():
        found, _, fix = details.partition("\n")
        rows.add_row(part, state, found)
        if fix:
            fixes.append(f"{part}: {fix}")
    console.show(rows)
    if fixes:  # outside the table, which would break a command over several lines
        print("", *fixes, sep="\n")
