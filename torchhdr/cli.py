"""The ``torchhdr`` command. Heavy imports wait for a command, so that help comes at once."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import torchhdr

_READ_OPTIONS = ("separator", "decimal", "header", "missing", "day_first")
_IMPUTERS = {"sinkhorn": "SinkhornImputer", "low-rank": "LowRankImputer", "ppca": "PPCAImputer"}
_LIST: dict[str, Any] = {"action": "append", "default": []}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except BrokenPipeError:  # as in `torchhdr predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        print("torchhdr: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchhdr", description=torchhdr.__doc__)
    parser.add_argument("--version", action="version", version=torchhdr.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    fit = commands.add_parser("fit", help="train a model on a table")
    fit.set_defaults(run=_fit)
    _add_table_arguments(fit)
    fit.add_argument("--target", required=True, metavar="COLUMN", help="the column to predict")
    fit.add_argument("--output", required=True, metavar="MODEL", help="the file to write")
    fit.add_argument("--task", choices=["regression", "classification"], help="default: inferred")
    _add_fitting_arguments(fit)
    fit.add_argument("--drop", metavar="COLUMN", help="leave it out; repeatable", **_LIST)
    fit.add_argument("--time-limit", type=float, metavar="SECONDS", help="stop training by then")

    predict = commands.add_parser("predict", help="predict each row of a table")
    predict.set_defaults(run=_predict)
    predict.add_argument("model", metavar="MODEL", help="a file that fit wrote")
    _add_table_arguments(predict)
    predict.add_argument("--output", metavar="CSV", help="default: standard output")

    impute = commands.add_parser("impute", help="fill the holes of a table")
    impute.set_defaults(run=_impute)
    _add_table_arguments(impute)
    _add_fitting_arguments(impute)
    impute.add_argument("--method", choices=_IMPUTERS, help="default: sinkhorn; low-rank if --mnar")
    impute.add_argument(
        "--mnar", metavar="COLUMN", help="its holes depend on its own values; repeatable", **_LIST
    )
    impute.add_argument("--skip", metavar="COLUMN", help="copy it as it is; repeatable", **_LIST)
    impute.add_argument("--output", metavar="CSV", help="default: standard output")
    return parser


def _add_table_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("table", metavar="TABLE", help="a CSV, Parquet or Excel file")
    group = command.add_argument_group("reading the table (inferred where not given)")
    either = argparse.BooleanOptionalAction
    group.add_argument("--separator", metavar="CHARACTER", help="between cells")
    group.add_argument("--decimal", metavar="MARK", choices=[".", ","], help="a point or a comma")
    group.add_argument("--header", action=either, help="whether a row names the columns")
    group.add_argument("--day-first", action=either, help="whether 01/02/2024 is in February")
    group.add_argument("--missing", metavar="VALUE", help="such as -200; repeatable", **_LIST)


def _add_fitting_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--categorical", metavar="COLUMN", help="a numeric column of labels; repeatable", **_LIST
    )
    command.add_argument("--device", default="auto", help="cpu, cuda or auto (default)")
    command.add_argument("--seed", type=int, default=0, dest="random_state", metavar="N")


def _fitting_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("categorical", "device", "random_state")}


def _read(options: argparse.Namespace, *, keep_empty: bool = False, **more: Any) -> Any:
    from torchhdr.tables.read import ReadOptions, read_source

    given = {name: getattr(options, name) for name in _READ_OPTIONS}
    return read_source(options.table, ReadOptions(**given, **more), keep_empty=keep_empty)


def _fit(options: argparse.Namespace) -> None:
    from torchhdr.core.files import check_destination
    from torchhdr.tables.infer import infer_schema
    from torchhdr.tables.target import looks_like_classes, split_target

    check_destination(options.output, options.table)
    table = _read(options, text=options.drop).frame
    features, target = split_target(table, options.target)
    features = _without(features, options.drop, "--drop")
    task = options.task or ("classification" if looks_like_classes(target) else "regression")

    print(f"{task} of {options.target!r} on {len(features):,} rows")
    if len(features) < len(table):
        print(f"left out: {len(table) - len(features):,} rows without a target")
    columns = infer_schema(features, options.categorical, pool_rare=True).columns
    for kind in ("number", "category", "date", "ignored"):
        if names := [column.name for column in columns if column.kind == kind]:
            print(f"{kind}: {', '.join(names)}", flush=True)

    build = torchhdr.TreeMLPRegressor if task == "regression" else torchhdr.TreeMLPClassifier
    model = build(time_limit=options.time_limit, **_fitting_options(options)).fit(features, target)
    model.save(options.output)
    metrics = ", ".join(f"{name} {value:.4g}" for name, value in model.held_out_metrics_.items())
    print(f"held out: {metrics}\nsaved {options.output}")


def _predict(options: argparse.Namespace) -> None:
    from torchhdr.core.files import check_destination
    from torchhdr.tables.write import prediction_frame, to_csv_text

    if options.output:
        check_destination(options.output, options.table, options.model)
    model = torchhdr.load(options.model)
    if not hasattr(model, "predict"):
        raise ValueError(f"{options.model} holds a {type(model).__name__}, which cannot predict.")
    table = _read(options, keep_empty=True, schema=model.schema_).frame
    outputs = getattr(model, "predict_proba", model.predict)(table)
    _write(options, to_csv_text(prediction_frame(outputs, model.targets_)))


def _impute(options: argparse.Namespace) -> None:
    from torchhdr.core.files import check_destination
    from torchhdr.tables.write import fill_source

    if options.output:
        check_destination(options.output, options.table)
    method = options.method or ("low-rank" if options.mnar else "sinkhorn")
    if options.mnar and method == "sinkhorn":
        raise ValueError("--mnar needs --method low-rank or --method ppca.")
    settings = _fitting_options(options) | ({"mnar_columns": options.mnar} if options.mnar else {})
    source = _read(options, keep_empty=True)
    table = _without(source.frame, options.skip, "--skip")
    imputer = getattr(torchhdr, _IMPUTERS[method])(**settings).set_output(transform="pandas")
    filled = source.frame.copy()
    # An imputer puts 0 in a column without values, which in a file would pass for an estimate.
    filled[table.columns] = imputer.fit_transform(table).mask(table.isna() & table.isna().all())
    _write(options, fill_source(source, filled))
    counts = source.frame.isna().sum() - filled.isna().sum()
    by_column = "".join(f"\n  {name}: {n:,}" for name, n in counts[counts > 0].items())
    print(f"filled {counts.sum():,} cells{by_column}", file=sys.stderr)
    if len(names := table.columns[filled[table.columns].isna().any()]):
        print(f"left unfilled, being empty or identifiers: {', '.join(names)}", file=sys.stderr)


def _without(table: Any, names: list[str], flag: str) -> Any:
    if absent := [name for name in names if name not in table.columns]:
        raise ValueError(f"{flag} names {absent}, which are not among the features.")
    return table.drop(columns=names)


def _write(options: argparse.Namespace, text: str) -> None:
    from torchhdr.core.files import write_atomically

    if options.output:
        write_atomically(options.output, text.encode())
    else:
        sys.stdout.write(text)
