"""/api/v1/benchmarks"""

from gpud.api.http.listing import query_of, read_selection
from gpud.api.http.routing import Routes, read_body
from gpud.bench.records import Benchmark, BenchmarkChange, NewBenchmark, WholeBenchmark
from gpud.control.controller import Controller
from gpud.protocol.records import Page, Pagination


def add_benchmarks(route: Routes, controller: Controller) -> None:
    benchmarks = controller.benchmarks

    @route("GET /api/v1/benchmarks", Page[Benchmark], query=query_of(Benchmark))
    def index() -> Page[Benchmark]:
        """List the benchmarks"""
        asked = read_selection(Benchmark)
        items, total = benchmarks.page(asked.filters, asked.search, asked.order, asked.start, asked.per_page)
        return Page(items, Pagination(asked.page, asked.per_page, total))

    @route("POST /api/v1/benchmarks", Benchmark, status=201, body=NewBenchmark)
    def create() -> Benchmark:
        """Benchmark a running instance of a model"""
        return benchmarks.create(read_body(NewBenchmark))

    @route("GET /api/v1/benchmarks/<name>", WholeBenchmark)
    def show(name: str) -> WholeBenchmark:
        """Show one benchmark, with a record of each request"""
        return benchmarks.whole(name)

    @route("PATCH /api/v1/benchmarks/<name>", Benchmark, body=BenchmarkChange)
    def change(name: str) -> Benchmark:
        """Rename a benchmark, or describe it"""
        return benchmarks.change(name, read_body(BenchmarkChange))

    @route("DELETE /api/v1/benchmarks/<name>", status=204)
    def delete(name: str) -> None:
        """Delete a benchmark. One that has not ended is stopped"""
        benchmarks.remove(name)

    @route("POST /api/v1/benchmarks/<name>/stop", Benchmark)
    def stop(name: str) -> Benchmark:
        """Stop a benchmark that has not ended"""
        return benchmarks.stop(name)
