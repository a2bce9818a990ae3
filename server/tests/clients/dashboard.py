"""Drives the dashboard in Chromium. The arguments are windrow, a folder, and a group of checks."""

import re
import sys
import time

from selenium.webdriver import ActionChains, Keys

from browser import TOKEN, Page, Server

# The width of one second in the plots of the last 5 minutes.
SECOND = 2


def is_near(text: str, wanted: float) -> bool:
    found = re.fullmatch(r"([\d.]+)(K?)(/s|%)?", text)
    return bool(found and abs(float(found[1]) * (1000 if found[2] else 1) / wanted - 1) < 0.1)


def names_need_a_token(server: Server, page: Page) -> None:
    with server.client("shop") as send:
        send("get <img/src=x>|" * 50)
    page.get(server.url)
    page.wait_for(lambda: page.texts("#status")[0].startswith("Serving"))
    assert page.get_log("browser") == []
    loaded = page.execute_script("return performance.getEntriesByType('resource')")
    assert all(resource["name"].startswith(server.url) for resource in loaded)
    page.find_element("id", "token").send_keys("wrong\n")
    page.wait_for(lambda: page.texts("#refusal") == ["That is not one of the server's tokens."])
    assert "shop" not in page.page_source
    page.find_element("id", "token").send_keys(TOKEN + "\n")
    page.wait_for(lambda: page.texts("#busiest-keys li")[:1] == ["shop: <img/src=x> 50"])
    assert page.texts("#busiest-tenants span") == ["shop"]
    assert page.texts("img") == []


def rare_gets_are_points(server: Server, page: Page) -> None:
    with server.traffic("shop", "get n|", 2.5):
        for title in ("Hit ratio", "Latency of gets"):
            page.wait_for(lambda title=title: len(page.strokes(title, ".dots")) >= 2)


def every_command_is_counted(server: Server, page: Page) -> None:
    changes = server.traffic("shop", "incr n 1|delete k|touch n 0|" * 30, 0.1)
    with changes, server.traffic("blog", "gat 0 n|" * 10, 0.1):
        page.wait_for(lambda: is_near(page.cell("shop", "Requests/s"), 900))
        page.wait_for(lambda: is_near(page.cell("blog", "Requests/s"), 100))
        page.wait_for(lambda: is_near(page.legend("Throughput")[0], 1000))
        assert page.cell("blog", "Hit ratio") == "100%"


def touches_are_no_hits_from_ram(server: Server, page: Page) -> None:
    with server.traffic("shop", "get n k|touch n 0|touch n 0|touch n 0|", 0.01):
        page.wait_for(lambda: all(is_near(text, 50) for text in page.legend("Hit ratio")))


def a_tenants_hit_ratio_is_recent(server: Server, page: Page) -> None:
    with server.client("blog") as send:
        for _ in range(16):
            send("get n|" * 1000)
    with server.traffic("blog", "get k|", 0.1):
        page.wait_for(lambda: page.cell("blog", "Hit ratio") == "0%")


def memory_is_shown_against_its_limit(server: Server, page: Page) -> None:
    total, limit, *_ = page.legend("Memory")
    with open(f"/proc/{server.process.pid}/status") as status:
        resident_kib = int(re.findall(r"VmRSS:\s+(\d+)", status.read())[0])
    assert is_near(total.removesuffix(" MiB"), resident_kib / 1024), total
    assert limit == "64 MiB"


def a_moment_and_a_range_can_be_chosen(_server: Server, page: Page) -> None:
    plot = page.find_element("css selector", "svg")
    x, _ = min(page.points("Throughput"), key=lambda point: point[1])
    offset = (x / 600 - 0.5) * plot.size["width"]
    ActionChains(page, 0).move_to_element_with_offset(plot, round(offset), 0).perform()
    assert page.texts("#moment")[0].startswith("Requests in the 1 s from")
    assert page.legend("Throughput")[0] != "–" and page.strokes("Memory", ".cursor")
    ActionChains(page, 0).move_to_element(page.find_element("id", "status")).perform()
    page.find_element("id", "range").send_keys(Keys.END)
    page.wait_for(lambda: len(page.points("Memory")) <= 2)
    page.find_element("id", "plots").send_keys(Keys.ARROW_LEFT)
    assert page.texts("#moment")[0].startswith("Requests in the 5 min from")


def the_busy_tenant_is_on_top(server: Server, page: Page) -> None:
    for name in [*(f"idle-{number:03}" for number in range(110)), "z" * 63]:
        server.create(name)
    with server.traffic("z" * 63, "get n|" * 10, 0.1):
        page.wait_for(lambda: page.texts("td")[:1] == ["z" * 63])
    assert page.texts("#page") == ["Page 1 of 5"]


def a_phone_shows_every_column(_server: Server, page: Page) -> None:
    screen = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    boxes = page.each("th, td, figure, html", "one.getBoundingClientRect().toJSON()")
    assert all(0 <= box["left"] < box["right"] <= 390 for box in boxes), boxes
    assert page.each("html", "one.scrollWidth") == [390]
    assert len(page.rows()[0]) == 7 and page.each("tbody tr", "one.offsetHeight")[0] < 200


def the_keyboard_sorts_and_pages(_server: Server, page: Page) -> None:
    def press(*keys: str) -> str:
        ActionChains(page, 0).send_keys(*keys).perform()
        return str(page.switch_to.active_element.text)

    page.find_element("id", "filter").send_keys("IDLE")
    assert press(Keys.TAB, Keys.TAB, Keys.ENTER) == "Next"
    assert page.texts("td")[0] == "idle-025"
    assert press(Keys.TAB, Keys.ENTER, Keys.ENTER) == "Name"
    assert page.texts("td")[0] == "idle-109"
    assert [press(Keys.TAB) for _ in range(6)] == page.texts("th")[1:]


def run_until_plotted(server: Server, page: Page, runs: int) -> list[list[tuple[float, float]]]:
    def is_plotted() -> bool:
        starts, strokes = (page.strokes("Throughput", kind) for kind in (".starts", ".line"))
        return len(starts) >= runs and bool(strokes) and strokes[-1][0][0] >= starts[-1][0][0]

    with server.traffic("shop", "get n|", 0.01):
        page.wait_for(lambda: is_plotted() and not page.texts(".stale"))
    return page.strokes("Throughput", ".line")


def a_stop_is_marked_and_leaves_a_gap(server: Server, page: Page) -> None:
    page.get(server.url)
    page.find_element("id", "token").send_keys(TOKEN + "\n")
    page.find_element("id", "range").send_keys(Keys.ARROW_DOWN)
    run_until_plotted(server, page, 1)
    server.stop(cleanly=True)
    stopped = time.monotonic()
    page.wait_for(lambda: "These figures are from" in page.texts("#status")[0])
    assert page.each("figure b", "getComputedStyle(one).textDecorationLine")[0] == "line-through"
    time.sleep(max(stopped + 20 - time.monotonic(), 0))
    server.start()
    outage_s = time.monotonic() - stopped
    before, after = run_until_plotted(server, page, 2)[-2:]
    assert abs((after[0][0] - before[-1][0]) / SECOND - outage_s) < 5, (before, after)


def a_restart_while_offline_is_a_gap(server: Server, page: Page) -> None:
    page.set_network_conditions(offline=True, latency=0, throughput=-1)
    page.wait_for(lambda: page.texts(".stale"))
    server.stop(cleanly=True)
    server.start()
    page.delete_network_conditions()
    assert len(run_until_plotted(server, page, 3)) >= 3
    assert not re.search("NaN|undefined|Infinity", page.page_source)
    for title in page.texts("figure h2"):
        points = page.points(title)
        assert all(0 <= x <= 600 and 0 <= y <= 200 for x, y in points), points


GROUPS = {
    "traffic": [
        names_need_a_token,
        rare_gets_are_points,
        every_command_is_counted,
        touches_are_no_hits_from_ram,
        a_tenants_hit_ratio_is_recent,
        memory_is_shown_against_its_limit,
        a_moment_and_a_range_can_be_chosen,
        the_busy_tenant_is_on_top,
        a_phone_shows_every_column,
        the_keyboard_sorts_and_pages,
    ],
    "outages": [a_stop_is_marked_and_leaves_a_gap, a_restart_while_offline_is_a_gap],
}

server = Server(*sys.argv[1:3])
try:
    server.create("shop")
    server.create("blog")
    with Page() as page:
        for check in GROUPS[sys.argv[3]]:
            check(server, page)
finally:
    server.stop(cleanly=False)
