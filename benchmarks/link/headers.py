"""The kernels' headers, with their sends and polls passed through paced.cuh."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jax_custom_ar._planner._strategies import DEFAULT_WORKSPACE_BYTES

_LINK = "device/transport/link.cuh"
_POLL = {"ptx::load_relaxed_if(": "link_.paced.poll(link_.peers(), "}
# By header, each text and what takes its place. There, `...` stands for the text itself.
_PATCHES = {
    _LINK: {
        "&control(peer)->headers[epoch_ & 1][rank()]": "&control(0)->headers[epoch_ & 1][peer]",
        "uint64_t since = 0;": "... paced.begin_polls();",
        "ptx::pause();\n    }": "... paced.end_polls();",
        " private:": "Paced paced; CAR_DEVICE const Peers& peers() const { return *peers_; } ...",
    },
    "device/transport/lamport.cuh": {
        "ptx::store_relaxed_if<kEvict>(": (
            "link_.paced.send<kEvict>(link_.peers(), link_.lamport(), "
        ),
        "void clear_if(bool wanted, char* at) {": "... Paced::clear(wanted, at);",
        "char* first = ptx::pinned(at(0, offset));": """...
            uint32_t words = 0;
            send(first, [&](bool wanted, char*, Word) { words += wanted; });
            link_.paced.book(link_.peers(), words * (kWorld - 1));""",
        "void send(uint32_t peer, uint32_t offset, const Part& part, Words words) const {": """...
            uint32_t valid = 0;
            for (int k = 0; k < K; ++k) valid += part.valid(k);
            link_.paced.book(link_.peers(), peer ? valid : 0);""",
        "static void peek(": "void peek(",
        "const Part& part, Words& words) {": "const Part& part, Words& words) const {",
        **_POLL,
    },
    "device/exchange/sharded.cuh": {
        "void publish(int slot) {": "... link_.paced.gathered_bytes = kRecordBytes;",
        **_POLL,
    },
    "device/transport/rings.cuh": {
        "link_.distance(after(between))": "link_.distance(0)",
        "link_.flag(after(between), rank_)": "link_.flag(0, before(between))",
        "link_.acquire_headers_if(signals());": "... PacedSteps paced(rows);",
        "link_.meet_signaller();": (
            "if (signals()) paced.await(); ... if (signals()) paced.start(link_.peers(), step);"
        ),
    },
}
# These lay their messages out in other ways, or read remotely.
_NOT_CARRIED = (
    "device/exchange/fp8_scatter.cuh",
    "device/exchange/one_shot_pull.cuh",
    "device/kernels/sharded_norm.cuh",
)


class Link(NamedTuple):
    """Each way. The planner's fit to published timings of H100s is 326 to 356 GB/s."""

    latency_us: float
    gb_per_s: float

    def __str__(self) -> str:
        return f"paced at {self.gb_per_s:g} GB/s and {self.latency_us:g} µs"

    def us(self, sent: float) -> float:
        """The least time in which a rank's `sent` bytes can arrive."""
        return self.latency_us + sent / self.gb_per_s / 1e3


def with_link(headers: Mapping[str, str], link: Link) -> dict[str, str]:
    constants = {
        "LATENCY_NS": round(1e3 * link.latency_us),
        "PICOSECONDS_A_WARP": math.ceil(512e3 / link.gb_per_s),
        "WORKSPACE_BYTES": DEFAULT_WORKSPACE_BYTES,
    }
    paced = "".join(f"#define PACED_{name} {value}ull\n" for name, value in constants.items())
    for name in ("paced.cuh", "paced_steps.cuh"):
        paced += Path(__file__).with_name(name).read_text()
    patched = dict(headers)
    for name, patches in _PATCHES.items():
        for old, new in patches.items():
            if patched[name].count(old) != 1:
                raise RuntimeError(f"{name} has changed, and the simulated link needs `{old}` once")
            patched[name] = patched[name].replace(old, new.replace("...", old))
    patched[_LINK] = patched[_LINK].replace("namespace car {", f"{paced}\nnamespace car {{", 1)
    refusal = "#error the simulated link does not carry this exchange\n"
    return patched | dict.fromkeys(_NOT_CARRIED, refusal)
