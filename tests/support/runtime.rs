//! Calling asynchronous clients from synchronous tests.

use std::sync::LazyLock;

use tokio::runtime::Runtime;

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(future)
}
