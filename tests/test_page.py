"""A run's report, and the episodes that it shows."""

import dataclasses
import html
import re
import shutil
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cpi_jax
from cpi_jax._src.app.cli.main import main

NAME = "<script>alert(1)</script> $x$ & größe"
SAVED = sorted(file.parent for file in (Path(__file__).parent / "saved").glob("**/run.json"))


def step(key, state, order):
    """Holding stock costs little, and so does buying. In the last two days, orders are wasted."""
    (stock, day), demand = state, jax.random.randint(key, (), 0, 3)
    served = jnp.minimum(stock + order, demand)
    profit = 3.0 * served - order * jnp.where(day >= 18, 20, 1)
    return (stock + order - served, day + 1), profit, False, {NAME: served}


def rule(observation, until=20):
    stock, day = observation
    return jnp.where(day < until, jnp.clip(3 - stock, 0, 3), 0)


@pytest.fixture(scope="module")
def shop():
    return cpi_jax.Problem(step=step, restart=lambda key: (0, 0), num_actions=4, horizon=20)


@pytest.fixture(scope="module")
def result(shop):
    found = cpi_jax.solve(shop, init=rule, tune={"until": (17, 20)}, budget=6e4)
    found.settings["model"] = NAME
    return found


@pytest.fixture(scope="module")
def file(result, tmp_path_factory):
    cpi_jax.save(result, folder := tmp_path_factory.mktemp("run"))
    with pytest.raises(SystemExit) as exit:
        main(["report", str(folder)])
    assert exit.value.code == 0
    return folder / "report.html"


def test_the_page_is_made_from_what_was_saved(result, file):
    text = file.read_text(encoding="utf-8")
    assert html.unescape(re.search('srcdoc="(.*)"', result._repr_html_(), re.DOTALL)[1]) == text
    assert re.search("<h1.*>A better policy was found", text)
    assert "So it rests on the ending" in text
    assert len(text) < 2e6
    assert result.simulator_steps + result.evaluation_steps <= 6e4


def test_the_worst_episode_can_be_played_again_from_its_seed(shop, result, file):
    cells = r'<th scope="row">seed (\d+)</th><td>(.+?)</td><td>(.+?)</td>'
    seed, *shown = re.search(cells, file.read_text(encoding="utf-8")).groups()
    played = [cpi_jax.episode(shop, each, seed=int(seed)) for each in (rule, result.policy)]
    assert [each["reward"].sum() for each in played] == pytest.approx(list(map(float, shown)))
    assert played[0][NAME][:17].tolist() == played[1][NAME][:17].tolist()


def test_an_environments_episode_is_the_plain_loops():
    def lean(observation):
        return int(observation[2] > 0)

    found = cpi_jax.episode(cpi_jax.from_gymnasium("CartPole-v1"), lean, seed=5)
    env = gymnasium.make("CartPole-v1")
    observation, over = env.reset(seed=5)[0], False
    for seen, action in zip(found["observation"], found["action"], strict=True):
        assert (seen.tolist(), action, over) == (observation.tolist(), lean(observation), False)
        observation, _, over, *_ = env.step(action)
    assert over


def test_a_rule_with_memory_has_it_in_an_episode(shop):
    class Alternating:
        last = 0

        def __call__(self, observation):
            self.last = 1 - self.last
            return self.last

    assert cpi_jax.episode(shop, Alternating())["action"].tolist() == [1, 0] * 10


def test_departures_are_where_the_policy_differs(result):
    steps, (old, new) = result._episodes["inputs"][:, 0], result._episodes["answers"][..., 0]
    assert np.array_equal(new, np.where(steps < result.parameters["until"], old, 0))


@pytest.mark.parametrize("folder", SAVED[::4], ids=lambda x: "/".join(x.parts[-2:]))
def test_runs_of_earlier_releases_have_a_page(folder, tmp_path):
    assert "<h1" in cpi_jax.report(folder, tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_run_that_proved_nothing_says_so_first(result, tmp_path):
    certificate = dataclasses.replace(result.certificate, updates=0, gain_at_least=0.0)
    kept = dataclasses.replace(result, certificate=certificate, _episodes={}, advice="Try more.")
    text = cpi_jax.report(kept, tmp_path / "page.html").read_text(encoding="utf-8")
    assert re.search("<h1>No policy was proved better.*</h1>\n<p>Try more.", text)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.parametrize("width", [1280, 360])
def test_in_a_browser_it_fits_loads_nothing_and_keeps_text_as_text(file, width):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("document.scripts.length") == 0
        assert page.get_by_role("rowheader", name=NAME).is_visible()
        widths = page.evaluate("[...document.images].map(x => x.naturalWidth && x.clientWidth)")
        assert len(widths) >= 7
        assert min(widths) >= 280
