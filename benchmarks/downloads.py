"""Compares `webseg crawl` with img2dataset, on a loopback server with 100 ms of latency.

    python -m benchmarks.downloads [--img2dataset PATH] [--urls 4000] [--photo 1024] [--side 512]

img2dataset pins old packages, so install it in its own environment. Without it, only webseg runs. Neither
tool applies rate limits or an explicit-image filter.
"""

import argparse
import asyncio
import glob
import os
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import cv2
import numpy as np
from aiohttp import web
from tabulate import tabulate

from data_prep.execution.parallel import get_cpu_count, thread_map

_LATENCY_SECONDS = 0.1
_PAGE_SIZE = 100


class ImageServer:
    """Serves `jpegs` and a SearXNG search endpoint that lists them, in a daemon thread."""

    def __init__(self, jpegs: list[bytes]) -> None:
        self.first_request_time: float | None = None
        self._jpegs = jpegs
        app = web.Application()
        app.add_routes([web.get("/search", self._search), web.get("/{index}.jpg", self._send_image)])
        runner = web.AppRunner(app, access_log=None)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start())
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        self.image_urls = [f"{self.url}/{index}.jpg" for index in range(len(jpegs))]
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _search(self, request: web.Request) -> web.Response:
        offset = (int(request.query["pageno"]) - 1) * _PAGE_SIZE
        urls = self.image_urls[offset : offset + _PAGE_SIZE]
        return web.json_response({"results": [{"img_src": url} for url in urls]})

    async def _send_image(self, request: web.Request) -> web.Response:
        self.first_request_time = self.first_request_time or time.time()
        await asyncio.sleep(_LATENCY_SECONDS)
        return web.Response(body=self._jpegs[int(request.match_info["index"])], content_type="image/jpeg")


def generate_jpegs(count: int, width: int) -> list[bytes]:
    """Returns distinct JPEGs with the bit rate of photographs, about 1.7 bits per pixel."""
    height = width * 3 // 4
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(128, 24, (height, width)), (0, 0), 0.8)
    noise = np.dstack([noise.astype(np.uint8)] * 3)

    def generate_jpeg(seed: int) -> bytes:
        coarse_image = np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)
        smooth_image = cv2.resize(coarse_image, (width, height), interpolation=cv2.INTER_CUBIC)
        image = cv2.addWeighted(smooth_image, 0.8, noise, 1, -100)
        return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()

    return list(thread_map(generate_jpeg, range(count)))


def measure_command(
    name: str, command: list[Any], server: ImageServer, output_directory: str
) -> dict[str, Any]:
    """The throughput excludes start-up: it covers the time from the first download to the last write."""
    server.first_request_time = None
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    # img2dataset's dependencies would otherwise contact their servers.
    environment |= {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled"}
    start_time = time.time()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
    )
    peak_kilobytes = 0
    while process.poll() is None:
        with open(f"/proc/{process.pid}/status") as file:
            values = [int(line.split()[1]) for line in file if line.startswith("VmHWM")]
        peak_kilobytes = max([peak_kilobytes, *values])
        time.sleep(0.05)
    total_seconds = time.time() - start_time
    paths = glob.glob(f"{output_directory}/*/*.jpg")
    assert paths and server.first_request_time, f"{name} wrote no image"
    return {
        "tool": name,
        "images": len(paths),
        "images/s": len(paths) / (max(map(os.path.getmtime, paths)) - server.first_request_time),
        "whole process, s": total_seconds,
        "longer side": max(cv2.imread(paths[0]).shape),
        "main process, MB": peak_kilobytes / 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--img2dataset", metavar="PATH", help="the img2dataset executable")
    parser.add_argument("--urls", dest="url_count", type=int, default=4000)
    parser.add_argument("--photo", dest="served_size", type=int, default=1024, help="served width, in pixels")
    parser.add_argument("--side", dest="stored_size", type=int, default=512, help="stored width, in pixels")
    arguments = parser.parse_args()
    jpegs = generate_jpegs(arguments.url_count, arguments.served_size)
    server = ImageServer(jpegs)
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "webseg_jax", "crawl", "cat", "--source", f"searxng:{server.url}"]
        command += [
            "--out",
            f"{directory}/webseg",
            "--per-class",
            len(jpegs),
            "--side",
            arguments.stored_size,
        ]
        command += ["--no-expand", "--no-explicit-filter", "--connections", 0, "--rate", 0, "--megabits", 0]
        rows = [measure_command("webseg", command, server, f"{directory}/webseg")]
        with open(f"{directory}/urls.txt", "w") as file:
            file.writelines(f"{url}\n" for url in server.image_urls)
        for thread_count in (32, 64, 128) if arguments.img2dataset else ():
            output_directory = f"{directory}/{thread_count}"
            command = [arguments.img2dataset, f"{directory}/urls.txt", "--output_folder", output_directory]
            command += ["--image_size", arguments.stored_size, "--resize_mode", "keep_ratio_largest"]
            command += ["--resize_only_if_bigger", "--skip_reencode"]
            command += ["--processes_count", get_cpu_count(), "--thread_count", thread_count]
            command += ["--number_sample_per_shard", -(-len(jpegs) // get_cpu_count())]
            name = f"img2dataset, {thread_count} threads per core"
            rows.append(measure_command(name, command, server, output_directory))
    print(f"mean file size: {np.mean(list(map(len, jpegs))) / 1e3:.0f} kB")
    rows = [row | {"webseg's ratio": rows[0]["images/s"] / row["images/s"]} for row in rows]
    print(tabulate(rows, "keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
