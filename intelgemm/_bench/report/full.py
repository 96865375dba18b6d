"""What `roofline --full` measured, as tables and as advice."""

from intelgemm._bench import token
from intelgemm._bench.report.data import Cost, Full, Heat

_NOTABLE_LOSS = 1.15  # of the family that the planner chose, against the faster
_NOTABLE_ERROR = 2  # of an assumed cost, either way
_NOISE_US = 0.5  # the shortest costs are differences of two timings

Table = tuple[list[str], list[list[str]]]  # its headings and its rows


def _loss(heat: Heat) -> float:
    """The planner's choice may not have raced, if INTELGEMM_ISA forces it."""
    fastest = min(heat["us"].values())
    return heat["us"].get(heat["chosen"], fastest) / fastest


def _error(cost: Cost) -> float:
    if cost["unit"] == "µs" and abs(cost["measured"] - cost["assumed"]) < _NOISE_US:
        return 1
    return max(cost["measured"] / cost["assumed"], cost["assumed"] / cost["measured"])


def changes(full: Full) -> list[str]:
    advice = []
    wrong = [check for check in full["bit_checks"] if not check["is_same"]]
    for isa in dict.fromkeys(check["isa"] for check in wrong):
        cases = ", ".join(check["case"] for check in wrong if check["isa"] == isa)
        cure = "Force another family with INTELGEMM_ISA, and send us this page."
        advice.append(f"Do not trust {isa} here: it gives other bits for {cases}. {cure}")
    worst = max(full["race"], key=_loss)
    if _loss(worst) > _NOTABLE_LOSS:
        choice = f"for {worst['rows']} rows of {worst['weights']} the planner takes {worst['chosen']}"
        advice.append(f"Run `intelgemm tune`: {choice}, which needs {_loss(worst):.2f} times as long.")
    furthest = max(full["costs"], key=_error)
    if _error(furthest) > _NOTABLE_ERROR:
        cure = "Run `intelgemm tune`, and with several nodes again with `--all-nodes`."
        figures = f"{furthest['measured']:.3g} {furthest['unit']}, and we assumed {furthest['assumed']:.4g}"
        advice.append(f"{cure} {furthest['name']}: {figures}.")
    return advice


def bits_summary(full: Full) -> str:
    checks = full["bit_checks"]
    if not checks:
        return "Only the portable kernels run here, so there is nothing to compare them with."
    families = ", ".join(dict.fromkeys(check["isa"] for check in checks))
    same = sum(check["is_same"] for check in checks)
    return f"{same} of {len(checks)} checks of {families} gave the bits of the portable kernels."


def r1_summary(full: Full) -> str:
    if "r1" not in full:
        return f"Layers of DeepSeek-R1's size were not timed: {full.get('r1_refusal')}."
    r1 = full["r1"]
    timed = r1["token"]
    run = f"{timed.get('layers_run', 0)} random layers of DeepSeek-R1's size, with {r1['experts']} experts,"
    prompt = f"A prompt of {r1['prompt']}: {r1['prompt'] * 1e6 / r1['prompt_us']:.1f} tokens/s."
    scaled = (
        f"ran on {timed.get('threads', 0):g} threads. Their times are scaled to its 61, without its head."
    )
    return f"{run} {scaled} {token.summary(timed)} {prompt}"


def costs_table(full: Full) -> Table:
    rows = [
        [
            cost["name"],
            cost["unit"],
            f"{cost['measured']:.3g}",
            f"{cost['assumed']:.4g}",
            f"{cost['measured'] / cost['assumed']:.2f}",
        ]
        for cost in full["costs"]
    ]
    return ["cost", "unit", "measured", "assumed", "ratio"], rows


def threads_table(full: Full) -> Table:
    headings = ["shape", "threads", "µs", "planned µs", "GB/s", "fraction"]
    rows = [
        [
            row["shape"],
            str(row.get("threads")),
            f"{row['us']:.1f}",
            f"{row.get('predicted_us', 0):.1f}",
            f"{row['gbps']:.1f}",
            f"{row['fraction']:.2f}",
        ]
        for row in sorted(full["by_threads"], key=lambda row: (-row["ic"], row["mb"]))
    ]
    return headings, rows


def race_tables(full: Full) -> list[Table]:
    """One for each kind of weights."""
    tables = []
    for weights in dict.fromkeys(heat["weights"] for heat in full["race"]):
        heats = [heat for heat in full["race"] if heat["weights"] == weights]
        headings = [f"rows of {weights}", *(f"{isa} µs" for isa in heats[0]["us"]), "chosen"]
        rows = [
            [str(heat["rows"]), *(f"{us:.0f}" for us in heat["us"].values()), heat["chosen"]]
            for heat in heats
        ]
        tables.append((headings, rows))
    return tables
