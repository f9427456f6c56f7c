#pragma once

#include <stdexcept>

#include "tokenmill/export.h"

namespace tokenmill {

/// The base of everything that tokenmill throws.
struct TOKENMILL_API Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A setting or a request is wrong. No request was accepted.
struct TOKENMILL_API InvalidArgument : Error {
  using Error::Error;
};

/// A model's or an adapter's files are missing, damaged, inconsistent or not supported.
struct TOKENMILL_API CheckpointError : Error {
  using Error::Error;
};

/// The model, its cache, a buffer or its threads do not fit.
struct TOKENMILL_API OutOfMemory : Error {
  using Error::Error;
};

/// `SchedulerConfig::max_queued_requests` requests already wait. Try again later.
struct TOKENMILL_API QueueFull : Error {
  using Error::Error;
};

/// The device is absent or has reported a fault.
struct TOKENMILL_API DeviceError : Error {
  using Error::Error;
};

/// The engine sleeps or is paused, or its weights are incomplete; the message says which.
struct TOKENMILL_API EngineNotReady : Error {
  using Error::Error;
};

/// The engine was shut down or has died; the message says which, and why.
struct TOKENMILL_API EngineStopped : Error {
  using Error::Error;
};

}  // namespace tokenmill
