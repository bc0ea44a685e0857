// These are the simulator's two dealings with Python: releasing the GIL, and naming the line that is running.
// The functions are declared here so that Python's headers need not be installed.
#pragma once

#include <string>

extern "C" {
int Py_IsInitialized();
int PyGILState_Check();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
void* PyEval_GetFrame();
void* PyFrame_GetBack(void*);
void* PyFrame_GetCode(void*);
int PyFrame_GetLineNumber(void*);
void* PyObject_GetAttrString(void*, const char*);
const char* PyUnicode_AsUTF8(void*);
void Py_IncRef(void*);
void Py_DecRef(void*);
}

namespace sim {

template <class Action>
void without_gil(Action action) {
  void* thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  action();
  if (thread) PyEval_RestoreThread(thread);
}

// Return the innermost Python line outside torch and the stand-in for NCCL. This takes the GIL, so hold no lock.
inline std::string python_line() {
  if (!Py_IsInitialized()) return "";
  std::string line;
  int gil = PyGILState_Ensure();
  void* frame = PyEval_GetFrame();
  Py_IncRef(frame);
  while (frame && line.empty()) {
    void* code = PyFrame_GetCode(frame);
    void* name = PyObject_GetAttrString(code, "co_filename");
    std::string file = PyUnicode_AsUTF8(name);
    bool is_own = file.find("/simulator/") != file.npos && file.find("/simulator/test_") == file.npos;
    if (!is_own && file.find("/torch/") == file.npos) line = file + ":" + std::to_string(PyFrame_GetLineNumber(frame));
    void* outer = PyFrame_GetBack(frame);
    for (void* object : {name, code, frame}) Py_DecRef(object);
    frame = outer;
  }
  Py_DecRef(frame);
  PyGILState_Release(gil);
  return line.empty() ? "torch" : line;
}

}  // namespace sim
