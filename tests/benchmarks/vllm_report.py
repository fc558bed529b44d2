"""The results as tables, and the warm first token as a chart."""

import itertools
import statistics

from tests.benchmarks.vllm_contenders import CONTENDERS, LIMIT

# Middle tones, which show on a white page and on a near-black one.
INK, OURS, THEIRS = "#767d86", "#2f7fe0", "#9aa1aa"


def print_warm(figure):
    print(f"\nWarm first token: {figure['model']}, {figure['tokens']} tokens cached ({_mib(figure['bytes'])})")
    columns = {"ms": ("ms", 1), "overhead_ms": ("ms over the limit", 1), "ratio": ("times the limit", 3)}
    _table(figure, columns)
    for name, result in figure["contenders"].items():
        if (left := CONTENDERS[name].left) > 1:
            print(f"{result['label']} cannot hit with one token left. It has {left}, and so has its limit.")


def print_shared(figure):
    print("\nOn a shared store")
    print_warm(figure)
    ran = {name: _column(result, "ms") for name, result in figure["contenders"].items() if "rounds" in result}
    for ours, theirs in itertools.permutations(ran, 2):
        one, other = CONTENDERS[ours], CONTENDERS[theirs]
        if one.ours and one.shared == other.shared:
            ratios = [mine / peer for mine, peer in zip(ran[ours], ran[theirs], strict=True)]
            print(f"{one.label} over {other.label}: {_spread(ratios, 2)}")


def print_miss(figure):
    work = f"{figure['prompts']} prompts of {figure['tokens']} tokens a round ({_mib(figure['bytes'])} of KV)"
    print(f"\nNothing hits: {work}, into a full store of {_mib(figure['store_bytes'])}")
    _table(figure, {"tokens_per_s": ("tokens/s", 0), "lost_percent": ("% lost", 1), "saved_percent": ("% saved", 0)})


def draw(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    warm = results["warm"]
    limit = statistics.median(_column(warm["contenders"][LIMIT], "ms"))
    others = [result for name, result in warm["contenders"].items() if name != LIMIT]
    others.sort(key=lambda result: statistics.median(_column(result, "overhead_ms") or [float("inf")]))
    style = {"font.size": 11, "svg.hashsalt": "kvconnector", "text.parse_math": False}
    colours = dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK)
    with matplotlib.rc_context(style | colours):
        figure = Figure(figsize=(8.5, 1.5 + 0.42 * len(others)), layout="constrained")
        axes = figure.subplots()
        ends = [_bar(axes, row, result, limit) for row, result in enumerate(others)]
        axes.axvline(limit, color=INK, linestyle="--", linewidth=1.2)
        mark = f"Limit: a hit in vLLM's own cache, {limit:.0f} ms"
        axes.annotate(mark, (limit, 1), (-4, 4), axes.get_xaxis_transform(), "offset points")
        axes.set_yticks(range(len(others)), [result["label"] for result in others])
        axes.set(xlim=(0, 1.3 * max([limit, *ends])), ylim=(len(others) - 0.4, -0.6))
        axes.set_xlabel(f"Time to first token in ms, {warm['tokens']:,} tokens cached (median and range)")
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def _bar(axes, row, result, limit):
    """Draw the overhead on top of the limit, since it is taken round by round. Returns where the bar's range ends."""
    if "failed" in result:
        end, text = limit, "did not run"
    else:
        times = [limit + overhead for overhead in _column(result, "overhead_ms")]
        middle, end = statistics.median(times), max(limit, *times)
        axes.barh(row, middle, height=0.62, color=OURS if result["ours"] else THEIRS)
        axes.hlines(row, min(times), max(times), color=INK, linewidth=1.5)
        text = f"{middle:.0f} ms ({middle - limit:+.0f})"
    axes.annotate(text, (end, row), (6, 0), textcoords="offset points", va="center")
    return end


def _table(figure, columns):
    print(f"{'median (least to most)':35}", *(f"{title:28}" for title, _ in columns.values()), sep="")
    for result in figure["contenders"].values():
        cells = [_spread(_column(result, key), digits) for key, (_, digits) in columns.items()]
        print(f"{result['label']:35}", f"did not run: {result['failed']}" if "failed" in result else "", *cells, sep="")


def _column(result, key):
    return [figures[key] for figures in result.get("rounds", []) if key in figures]


def _spread(values, digits):
    if not values:
        return ""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})".ljust(28)


def _mib(size):
    return f"{size / 2**20:.0f} MiB"
