"""The GPU whose memory an array lies in. An array in host memory has no place."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    vendor: str
    number: int

    def __str__(self) -> str:
        return f"cuda:{self.number}"  # as torch calls it, on either vendor's cards


def where(place: Place | None) -> str:
    return f"on {place}" if place else "in host memory"
