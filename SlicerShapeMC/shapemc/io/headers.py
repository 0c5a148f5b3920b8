"""The text at the top of NRRD and MetaImage files, of which SimpleITK keeps only a part."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from shapemc.io.files import ending


@dataclass(frozen=True)
class Header:
    """The fields, by their names in lower case without spaces, and where the voxels' bytes begin."""

    fields: dict[str, str]
    data: Path
    start: int

    @classmethod
    def of(cls, path: Path) -> "Header":
        fields, is_nrrd = {}, ending(path) not in (".mha", ".mhd")
        with path.open("rb") as file:
            for line in file:
                if field := re.match(r"([\w ]+?) *(?:: |=) *(.*)", line.decode(errors="replace").strip()):
                    fields[field[1].lower().replace(" ", "")] = field[2]
                if (is_nrrd and not line.strip()) or "elementdatafile" in fields:
                    break
            start = file.tell()
        named = fields.get("datafile") or fields.get("elementdatafile", "LOCAL")
        return cls(fields, path, start) if named.upper() == "LOCAL" else cls(fields, path.parent / named, 0)

    @property
    def is_compressed(self) -> bool:
        """Whether the voxels are one gzip or zlib stream, and not raw or spread over several files."""
        stated = self.fields.get("encoding") or self.fields.get("compresseddata", "")
        return stated.lower() in ("gz", "gzip", "true") and os.path.isfile(self.data)  # noqa: PTH113 (never raises)
