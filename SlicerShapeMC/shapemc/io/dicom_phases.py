"""The phases of a 4D CT among DICOM files.

Scanners write either one series for each phase, or all phases in one series. The steps are:

1. Group the slices into stacks. Leave out the projections over time, such as the MIP and the average.
2. Split each stack that has several slices at each position. The first tag that tells these slices apart is used. If
   no tag has one value for each phase, the slices at each position are taken in the order of their acquisition.
3. Choose the volumes that are phases, and name and order them. If the tags state percentages of the breathing cycle,
   a volume without one is not a phase. It may be a planning CT, for example.

No pixel is read here, and no name or message quotes a tag that could identify a patient.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom

from shapemc.arrays import Ints
from shapemc.errors import InputError
from shapemc.io.dicom import (
    POSITION_TOLERANCE,
    DicomFile,
    Member,
    Series,
    SliceStack,
    find_volumes,
    frame_tags,
    read_header,
    series_of_stack,
)
from shapemc.io.files import MIN_SLICES

# The words by which descriptions, comments, image types and file names mark a projection over time.
PROJECTION_WORDS = re.compile(
    r"(?<![a-z])(t?mip|t?m(in|ax)-?ip|aip|ave|aveip|avg|average|averaged|mean|maximum|minimum|untagged)(?![a-z])",
    re.IGNORECASE,
)
# A percentage, as in "T=50%" or "Gated, 50.0%". Scans that are sorted by amplitude have "25% In" and "25% Ex".
PERCENTAGE = re.compile(r"(\d+(?:\.\d+)?) *% *(in|ex)?", re.IGNORECASE)
PERCENTAGE_RANGE = re.compile(r"(?<![\w.])0 *%? *(-|to) *\d+ *%")  # as in "0 - 90 %", which describes all the phases
MAX_PERCENTAGES = 3  # in one text; another percentage, such as the strength of a filter, may come before the phase

# Each of these tags may count the phases. The second name is the functional group that holds it in an enhanced file.
COUNTER_TAGS = (
    ("TemporalPositionIdentifier", "FrameContentSequence"),
    ("TemporalPositionIndex", "FrameContentSequence"),
    ("TriggerTime", "FrameContentSequence"),
    ("NominalRespiratoryTriggerDelayTime", "RespiratorySynchronizationSequence"),
    ("AcquisitionNumber", "FrameContentSequence"),
    ("FrameAcquisitionNumber", "FrameContentSequence"),
)

# These two were set by trial during development.
MIN_PHASE_COVERAGE = 0.75  # the share of a series' positions that each of its phases must have
MIN_LIKE_SERIES = 3  # this many series of one voxel size are a 4D CT, and other series beside them are not its phases

UNSORTED_CINE = (
    "This is a cine scan whose slices have not been sorted by the phase of breathing. "
    "Export the sorted phases from the scanner's 4D software."
)


class Percentage(NamedTuple):
    """A stated phase. `direction` is "in" or "ex" if the value is a share of the amplitude, and otherwise empty."""

    value: float
    direction: str = ""

    @property
    def name(self) -> str:
        """A name such as "phase_00", "phase_12.5" or "phase_25_ex"."""
        return f"phase_{self.value:02g}_{self.direction}".rstrip("_")

    @property
    def time(self) -> float:
        """A number that grows during the cycle. The amplitude rises while breathing in, and then falls."""
        return 200 - self.value if self.direction == "ex" else self.value


@dataclass(frozen=True, eq=False)
class TaggedSlice:
    """A slice, and what its tags say about its phase.

    Attributes:
        member: The slice and its file.
        percentages: The value of each source of percentages, from the most to the least reliable. It may be None.
        counters: The value of each of `COUNTER_TAGS`, or None.
        instance: The instance number of the file and the number of the frame, or None.
        is_projection: Whether it combines several phases.
        is_cine: Whether the scanner took it in a series of images at one position of the couch.
    """

    member: Member
    percentages: list[Percentage | None]
    counters: list[float | None]
    instance: tuple[float, int] | None
    is_projection: bool
    is_cine: bool


Volume = list[TaggedSlice]


def find_dicom_phases(paths: Sequence[Path]) -> tuple[dict[str, Series], int]:
    """Return the phases among DICOM files by their names, in the order of time, and the number of other volumes."""
    stacks = find_volumes([read_header(path) for path in paths])
    volumes: list[Volume] = []
    split_stacks = []
    projection_count = 0
    for stack in stacks:
        slices = _tag_slices(stack)
        kept = [one for one in slices if not one.is_projection]
        projection_count += len(kept) < len(slices)
        if len(kept) >= MIN_SLICES:
            parts = _split_by_phase(kept)
            volumes += parts
            if len(parts) > 1:
                split_stacks.append(parts)
    if len({volume[0].member[0].patient_id for volume in volumes}) > 1:
        raise InputError("These DICOM files are of several patients. Give the folder of one patient's 4D CT.")

    phases = _name_by_percentage(volumes) or _name_by_order(volumes, split_stacks)
    series_by_name = {name: _as_series(volume) for name, volume in phases.items()}
    return series_by_name, projection_count + len(volumes) - len(phases)


# Step 1: the tags.


def _tag_slices(stack: SliceStack) -> Volume:
    members_by_file: dict[DicomFile, list[Member]] = defaultdict(list)
    for member in stack.members.values():
        members_by_file[member[0]].append(member)
    slices = []
    for file, members in members_by_file.items():
        header = pydicom.dcmread(file.path, stop_before_pixels=True, force=True)
        slices += [_tag_slice(member, header) for member in members]
    return slices


def _tag_slice(member: Member, header: pydicom.Dataset) -> TaggedSlice:
    frame = member[1].frame
    own_groups = header.get("PerFrameFunctionalGroupsSequence") or ()
    groups = [*own_groups[frame : frame + 1], *(header.get("SharedFunctionalGroupsSequence") or ())]

    def number(keyword: str, sequence: str) -> float | None:
        try:
            return float(frame_tags(sequence, [*groups, header], header).get(keyword))
        except (TypeError, ValueError):  # The tag is missing, empty or not a number.
            return None

    content = frame_tags("FrameContentSequence", groups, header)
    comments = str(content.get("FrameComments") or header.get("ImageComments") or "")
    description = str(header.get("SeriesDescription") or "")
    nominal = number("NominalPercentageOfRespiratoryPhase", "RespiratorySynchronizationSequence")
    stated = None if nominal is None else Percentage(round(nominal, 1))
    instance_number = number("InstanceNumber", "FrameContentSequence")
    return TaggedSlice(
        member=member,
        percentages=[stated, *_percentages_in(description), *_percentages_in(comments)],
        counters=[number(keyword, sequence) for keyword, sequence in COUNTER_TAGS],
        instance=None if instance_number is None else (instance_number, frame),
        is_projection=bool(PROJECTION_WORDS.search(f"{description} {comments} {header.get('ImageType')}")),
        is_cine="CINE" in str(header.get("ScanOptions")),
    )


def _percentages_in(text: str) -> list[Percentage | None]:
    """Return the first `MAX_PERCENTAGES` percentages of a text, with None for each that it lacks."""
    matches = PERCENTAGE.findall(PERCENTAGE_RANGE.sub("", text))
    percentages = [Percentage(float(value), direction.lower()) for value, direction in matches]
    return [*percentages, *[None] * MAX_PERCENTAGES][:MAX_PERCENTAGES]


def _percentage(index: int, tagged: TaggedSlice) -> Percentage | None:
    return tagged.percentages[index]


def _counter(index: int, tagged: TaggedSlice) -> float | None:
    return tagged.counters[index]


def _instance(tagged: TaggedSlice) -> tuple[float, int] | None:
    return tagged.instance


Key = Callable[[TaggedSlice], Any]
PERCENTAGE_KEYS: list[Key] = [partial(_percentage, index) for index in range(1 + 2 * MAX_PERCENTAGES)]
COUNTER_KEYS: list[Key] = [partial(_counter, index) for index in range(len(COUNTER_TAGS))]


# Step 2: the phases within one series.


def _split_by_phase(slices: Volume) -> list[Volume]:
    """Return the volumes that a stack holds. That is the stack itself, unless most of its positions are repeated."""
    positions = _position_numbers(slices)
    if np.median(np.bincount(positions)) < 2:
        return [slices]
    for key in PERCENTAGE_KEYS:
        if volumes := _group_by_value(slices, positions, key):
            return volumes
    if slices[0].is_cine:
        # The images at each position of the couch begin at another moment of the breath, so their order is no phase.
        raise InputError(UNSORTED_CINE)
    for key in COUNTER_KEYS:
        if volumes := _group_by_value(slices, positions, key):
            return volumes
    for key in (*COUNTER_KEYS, _instance):
        if volumes := _group_by_rank(slices, positions, key):
            return volumes
    raise InputError(
        "Several slices lie at each position, but their tags do not sort them into whole phases. Slices may be "
        "missing. Export the 4D CT again, with one series for each phase."
    )


def _position_numbers(slices: Volume) -> Ints:
    """Return the (n,) number of each slice's position along the normal, from 0."""
    normal = slices[0].member[1].normal
    heights = np.array([tagged.member[1].origin @ normal for tagged in slices])
    order = np.argsort(heights)
    numbers = np.empty(len(slices), int)
    numbers[order] = np.cumsum(np.diff(heights[order], prepend=heights.min()) >= POSITION_TOLERANCE)
    return numbers


def _group_by_value(slices: Volume, positions: Ints, key: Key) -> list[Volume]:
    """Return one volume for each value of a tag, or no volumes if the values do not give whole phases."""
    values = [key(tagged) for tagged in slices]
    has_repeats = len(set(zip(values, positions, strict=True))) < len(slices)
    if None in values or has_repeats or min(Counter(values).values()) < MIN_PHASE_COVERAGE * (positions.max() + 1):
        return []
    return [[tagged for tagged in slices if key(tagged) == value] for value in sorted(set(values))]


def _group_by_rank(slices: Volume, positions: Ints, key: Key) -> list[Volume]:
    """Return the volume of the first slice at each position, that of the second, and so on, in the order of a tag.

    There are no volumes if the tag does not order the slices, or if one position has fewer slices than another.
    """
    values = [key(tagged) for tagged in slices]
    has_repeats = len(set(zip(values, positions, strict=True))) < len(slices)
    counts = np.bincount(positions)
    if None in values or has_repeats or np.ptp(counts) > 0:
        return []
    order = sorted(range(len(slices)), key=lambda index: (positions[index], values[index]))
    return [[slices[index] for index in order[rank :: counts[0]]] for rank in range(counts[0])]


# Step 3: the choice and the names of the phases.


def _name_by_percentage(volumes: list[Volume]) -> dict[str, Volume]:
    """Return the volumes that state their percentage, or none if no source of percentages tells volumes apart."""
    for key in PERCENTAGE_KEYS:
        volumes_by_percentage: dict[Percentage, list[Volume]] = defaultdict(list)
        for volume in volumes:
            percentage = key(volume[0])
            if percentage is not None and all(key(tagged) == percentage for tagged in volume):
                volumes_by_percentage[percentage].append(volume)
        if len(volumes_by_percentage) < 2:
            continue
        phases = {}
        for percentage in sorted(volumes_by_percentage, key=lambda percentage: percentage.time):
            _refuse_second_scan(volumes_by_percentage[percentage])
            phases[percentage.name] = volumes_by_percentage[percentage][0]
        return phases
    return {}


def _name_by_order(volumes: list[Volume], split_stacks: list[list[Volume]]) -> dict[str, Volume]:
    """Return the phases of a scan without percentages, as "frame_1", "frame_2" and so on."""
    _refuse_second_scan([parts[0] for parts in split_stacks])
    if split_stacks:
        phases = split_stacks[0]
    else:
        volumes_by_spacing: dict[tuple[float, ...], list[Volume]] = defaultdict(list)
        for volume in volumes:
            volumes_by_spacing[tuple(_as_series(volume).grid.spacing.round(2))].append(volume)
        like_volumes = max(volumes_by_spacing.values(), key=len, default=[])
        phases = sorted(like_volumes if len(like_volumes) >= MIN_LIKE_SERIES else volumes, key=_order_of_series)
    return {f"frame_{number}": volume for number, volume in enumerate(phases, start=1)}


def _order_of_series(volume: Volume) -> tuple[Any, ...]:
    """Return what sorts whole series in time: their counters, and then their series numbers."""
    series_number = volume[0].member[0].series_number
    counters = [min(key(tagged) or 0 for tagged in volume) for key in COUNTER_KEYS]
    return *counters, len(series_number), series_number


def _refuse_second_scan(same_phase: list[Volume]) -> None:
    if len(same_phase) > 1:
        first, second = (volume[0].member[0] for volume in same_phase[:2])
        raise InputError(
            f"There are two 4D CTs here: series {first.series_number} and {second.series_number} show the same phase "
            f"(see {first.path.name} and {second.path.name}). Copy the series of one 4D CT to a folder of their own."
        )


def _as_series(volume: Volume) -> Series:
    members: dict[object, Member] = dict(enumerate(tagged.member for tagged in volume))
    return series_of_stack(SliceStack(*volume[0].member, members))
