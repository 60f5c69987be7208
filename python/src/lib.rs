//! `nearwire._native`: converts arguments, releases the GIL and calls the `nearwire` crate.

mod anchors;
mod array;
mod batches;
mod blocking;
mod cli;
mod dlpack;
mod drop_in;
mod engine;
mod errors;
mod feed;
mod gpu;
mod group;
mod handle;
mod log;
mod memory;
mod ndarray;
mod options;
mod part;
mod read;
mod rows;
mod store;
mod topology;
mod whole;

use pyo3::prelude::*;

// The GIL guards ndarrays while their fields are read.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    nearwire::raw::set_interrupt_check(blocking::is_interrupted);
    log::install();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<array::ArrayBase>()?;
    module.add_class::<handle::Handle>()?;
    module.add_class::<batches::BatchesBase>()?;
    module.add_class::<drop_in::DropInBase>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<engine::Region>()?;
    module.add_class::<feed::Feed>()?;
    module.add_class::<gpu::Order>()?;
    module.add_class::<gpu::Pin>()?;
    module.add_class::<group::PyGroup>()?;
    module.add_class::<memory::PyMemory>()?;
    module.add_class::<read::Transfer>()?;
    module.add_class::<store::Store>()?;
    module.add_class::<topology::Topology>()?;
    module.add_function(wrap_pyfunction!(cli::run_cli, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::describe_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::default_gpu, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::gpu_memory, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::join_streams, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::search_wheels_in, module)?)?;
    module.add_function(wrap_pyfunction!(drop_in::register, module)?)?;
    module.add_function(wrap_pyfunction!(drop_in::registrations, module)?)?;
    module.add_function(wrap_pyfunction!(log::log_level, module)?)?;
    module.add_function(wrap_pyfunction!(read::read, module)?)?;
    module.add_function(wrap_pyfunction!(read::read_async, module)?)?;
    module.add_function(wrap_pyfunction!(store::fail_closing_stores, module)?)?;
    module.add_function(wrap_pyfunction!(store::finish_traces, module)?)?;
    module.add_function(wrap_pyfunction!(store::trace_wait, module)?)?;
    module.add_function(wrap_pyfunction!(store::wait_for_closing_stores, module)?)?;
    module.add_function(wrap_pyfunction!(whole::read_whole, module)?)?;
    // The module is private, so the stub need not repeat this list.
    module.delattr("__all__")
}
