// A C extension that takes a tensor from Python and reads its memory, without a word to torch's dispatcher.

#include <Python.h>

#include <ATen/core/TensorBase.h>

// The start of torch's THPVariable, whose own header takes many times as long to compile.
struct Variable {
  PyObject_HEAD
  at::TensorBase tensor;
};

// Sums the elements of a matrix of doubles, each times the number of its row, so that every row must be in its place.
static PyObject* weighted_sum(PyObject*, PyObject* argument) {
  try {
    const at::TensorBase& matrix = reinterpret_cast<Variable*>(argument)->tensor;
    const double* data = matrix.const_data_ptr<double>();
    TORCH_CHECK(data != nullptr, "weighted_sum got a tensor without memory");
    double sum = 0;
    for (int64_t row = 0; row < matrix.size(0); ++row)
      for (int64_t column = 0; column < matrix.size(1); ++column)
        sum += (row + 1) * data[row * matrix.stride(0) + column * matrix.stride(1)];
    return PyFloat_FromDouble(sum);
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());  // As torch's bindings do.
    return nullptr;
  }
}

static PyMethodDef functions[] = {{"weighted_sum", weighted_sum, METH_O, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "extension", nullptr, -1, functions};

PyMODINIT_FUNC PyInit_extension() { return PyModule_Create(&definition); }
