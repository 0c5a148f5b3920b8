"""A real browser without a graphics card or a network, for the tests and the benchmark of the report."""

import os
import shutil

BROWSER_FLAGS = [
    "headless",
    "disable-gpu",
    "disable-quic",
    "no-first-run",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
    "disable-3d-apis",
    "window-size=1240,950",
]


def has_chromium():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def start_chromium():
    """Return a Selenium session. Use it in a `with` statement, which ends the browser."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in BROWSER_FLAGS:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it.
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
